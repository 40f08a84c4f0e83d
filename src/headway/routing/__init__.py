"""Which replica takes a request. The fleet and the simulator share this policy."""
