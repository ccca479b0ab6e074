"""The prefix cache's disk tier. `tier.DiskTier` is the entry point."""
