"""The operations of drafters."""
