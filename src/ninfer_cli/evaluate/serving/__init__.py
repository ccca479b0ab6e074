"""`ninfer bench --url`: a load generator for a running server."""
