"""A SIMT emulator: the real `.cu` files, built by the host's C++ compiler, behind the `Device` protocol.

A block's threads are fibres. It is built to make mistakes show: fresh memory is NaN, async copies land only at their
wait, each warp runs as far as it can before the next starts, and every other launch of a kernel runs backwards.
Blocks and launches run one after another, so races between them need a real GPU, and a spin-wait never ends.
"""

from tests.emulator.device import DEFAULT_CARD, EmulatedDevice
from tests.emulator.errors import EmulatorError

__all__ = ["DEFAULT_CARD", "EmulatedDevice", "EmulatorError"]
