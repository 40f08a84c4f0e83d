"""The step loop, and the events that it gives off."""
