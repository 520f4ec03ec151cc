"""The native runner: C++ kernels that run a model on the CPU."""
