"""Models as flat programs of coarse ops, with the state that they keep."""
