"""The NVIDIA executor: torch for dense products, and Triton kernels for the rest."""
