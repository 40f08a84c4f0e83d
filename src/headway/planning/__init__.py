"""Answers how many users a machine can serve: by bound, by simulation and by measurement."""
