"""Safetensors checkpoints whose weights are already quantized. Each file turns one format into Tensors."""
