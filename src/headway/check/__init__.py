"""Compares a back end's kernels with the reference, on a shortened model."""
