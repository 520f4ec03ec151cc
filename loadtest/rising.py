"""A second locustfile, which makes the load rise: one user, then twice as many at each step, up to --users."""

from locust import LoadTestShape

_DEFAULT_USERS = 64
_DEFAULT_SECONDS = 210


class RisingLoad(LoadTestShape):
    use_common_options = True  # --users is the peak, and --run-time is shared equally between the steps

    def tick(self) -> tuple[int, float] | None:
        options = self.runner.environment.parsed_options if self.runner else None
        peak: int = getattr(options, "num_users", None) or _DEFAULT_USERS
        seconds: int = getattr(options, "run_time", None) or _DEFAULT_SECONDS
        steps = (peak - 1).bit_length() + 1
        step = int(self.get_run_time() / seconds * steps)  # type: ignore[no-untyped-call]
        return (min(2**step, peak), peak) if step < steps else None
