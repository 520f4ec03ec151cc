"""The runner for any transformers decoder, on the CPU or an NVIDIA GPU."""
