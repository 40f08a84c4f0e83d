"""Tool calls: offering tools to a model, and reading its calls in each family's format."""
