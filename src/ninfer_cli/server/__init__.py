"""The HTTP server: its life cycle, the APIs, the web page and the replicas."""
