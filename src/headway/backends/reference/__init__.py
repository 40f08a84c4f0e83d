"""The NumPy executor: slow, plain, and the oracle for the others."""
