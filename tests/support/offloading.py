"""Puts a tiny model's weights on the host in stated shares, which no flag is fine enough for."""

from unittest.mock import patch

from ninfer_cli.engine import runtime
from ninfer_cli.engine.load.memory import Fitter


def offloading(offload, host_experts=True):
    """A context manager within which every `Runtime` starts with this `Offload`."""

    def fit_model(artifact, factory, options, *sizes):
        fitter = Fitter(artifact, factory, options, *sizes)
        planned = fitter.declared(fitter.chunk, options.slots, offload, host_experts)
        return fitter.layout(planned, fitter.pages(planned, fitter.headroom))

    return patch.object(runtime, "fit_model", fit_model)
