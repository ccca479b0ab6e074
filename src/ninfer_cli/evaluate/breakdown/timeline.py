"""Times each step of a pass within the pass, by the GPU's clock.

With PDL a kernel starts before the previous one ends. So a step's time runs from the end of the step before it to
its own end. The timestamps are taken on a second stream, which leaves the chain of kernels as it is.
"""

from itertools import pairwise

import numpy as np

from ninfer_cli.engine.autotune.timing import Seconds
from ninfer_cli.engine.autotune.trace import LaunchTrace
from ninfer_cli.gpu.device import Device


def time_steps(device: Device, trace: LaunchTrace, replays: int) -> Seconds:
    """Return each step's median time. The trace runs as a graph if it can, so that the host does not hold it up."""
    stamps: list[object] = []

    def stamp() -> None:
        stamps.append(device.timestamp())

    def play() -> None:
        stamps.clear()
        for step in trace.steps:
            device.fork(stamp)
            LaunchTrace([step]).play(device)
        device.fork(stamp)()

    replay, times = device.capture(play) if trace.capturable else play, []
    for _ in range(replays):
        trace.play(device)  # This keeps the GPU busy, and at its clock, while the host queues the timed pass.
        replay()
        device.mark()()
        times.append([device.seconds_between(start, end) for start, end in pairwise(stamps)])
    return np.asarray(np.median(times, axis=0))
