"""Who runs in each step, and who is refused: plain Python over integers."""
