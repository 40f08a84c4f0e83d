"""One file for each of the lab's views."""
