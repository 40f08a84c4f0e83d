"""Executors, which run a model's program."""
