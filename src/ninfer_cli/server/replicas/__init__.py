"""Several servers behind one port, placed and kept alive by Ray Serve."""
