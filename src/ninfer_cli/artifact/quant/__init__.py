"""Weight formats, quantisation, and input transforms."""
