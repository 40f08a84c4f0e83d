"""From the address of a picture to its pixels."""
