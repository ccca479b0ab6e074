"""What every route shares: access, bodies, errors, logging and server-sent events."""
