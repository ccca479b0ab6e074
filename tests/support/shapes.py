"""Configs between the tiny and the real."""

from ninfer_cli.artifact.synthetic import config_27b

NARROW_27B = config_27b(layers=4) | {"hidden_size": 256, "intermediate_size": 512}
"""The 27B's heads and vocabulary, at a twentieth of the work."""
