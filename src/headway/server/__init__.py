"""HTTP protocols and metrics."""
