"""Several models and replicas behind one address, on Ray Serve."""
