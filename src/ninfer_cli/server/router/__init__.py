"""Several models behind one port, each loaded on demand into a child process."""
