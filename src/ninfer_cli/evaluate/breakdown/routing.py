"""How many experts each MoE layer of a pass really reads. Only the GPU knows, so the pass is replayed to ask it."""

from dataclasses import dataclass

import numpy as np

from ninfer_cli.engine.autotune.trace import Launch, LaunchTrace
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import Workspace


@dataclass(frozen=True)
class Routing:
    top_k: int
    used: int
    """The experts that at least one token chose."""


def read_routings(workspace: Workspace, trace: LaunchTrace, tokens: int) -> dict[int, Routing]:
    """Return each layer's routing, by the index of the first step that reads its router's scores."""
    device, routings, routed = workspace.device, {}, False
    for index, (owner, step) in enumerate(trace.steps):
        parameters = dict(step.kernel.parameters) if isinstance(step, Launch) else {}
        was_routed, routed = routed, parameters.keys() >= {"EXPERTS", "TOP_K", "STRIDE"}
        if routed and not was_routed:
            experts, top_k, stride = (int(parameters[name]) for name in ("EXPERTS", "TOP_K", "STRIDE"))
            scores = np.empty((tokens, stride), np.float32)
            device.download(scores.view(np.uint8), workspace.scratch(Scratch.MOE_SCORES, scores.nbytes))
            device.mark()()
            chosen = np.argpartition(scores[:, :experts], -top_k)[:, -top_k:]
            routings[index] = Routing(top_k, len(np.unique(chosen)))
        LaunchTrace([(owner, step)]).play(device)
    return routings
