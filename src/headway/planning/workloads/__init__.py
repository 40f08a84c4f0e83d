"""The requests that are simulated or sent: generated, or read from a trace."""
