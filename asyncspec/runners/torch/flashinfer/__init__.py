"""FlashInfer's kernels: attention, the operators of the fused pass, and their trials at start."""
