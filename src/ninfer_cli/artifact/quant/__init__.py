"""Weight formats, quantisation, and the transforms that a matrix wants of its input."""
