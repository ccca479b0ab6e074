"""`ninfer bench --breakdown`: the time of each kernel in a pass."""
