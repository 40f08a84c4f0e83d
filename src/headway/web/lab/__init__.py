"""Interactive views of the planner. Each turns a few inputs into charts."""
