"""Finding checkpoints, reading them, and choosing each matrix's precision."""
