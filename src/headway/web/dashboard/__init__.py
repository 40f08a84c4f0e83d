"""The live page of a running server."""
