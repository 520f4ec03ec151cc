"""The native runner: C++ kernels for Llama-family models on the CPU."""
