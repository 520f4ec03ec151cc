"""Which sequences run in a step, and on which pages. No tensors, no event loop, no clock."""
