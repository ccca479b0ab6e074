"""The prefix cache's tier on disk. The rest of the engine uses `tier`, and its `key`."""
