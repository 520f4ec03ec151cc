"""One file for each family of models that the kernels serve. `registry.py` lists them."""
