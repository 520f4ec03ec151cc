"""What locust's users do. All of it is blocking I/O, which locust makes concurrent."""
