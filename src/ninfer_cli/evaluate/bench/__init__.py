"""`ninfer bench`: prefill and decode speed against the roofline."""
