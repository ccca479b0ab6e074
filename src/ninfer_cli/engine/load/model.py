"""Loads a model by its path or name, for `Engine` and for the commands."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.resolve import resolve
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.load.budget import needs_of
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.gpu.compile.cache import start_wait
from ninfer_cli.gpu.driver import driver_starting


@dataclass(frozen=True)
class LoadedModel:
    artifact: Artifact
    frontend: Frontend
    runtime: Runtime

    def close(self) -> None:
        with self.artifact:
            self.runtime.close()


def load_model(
    model: str | os.PathLike[str] | Artifact,
    options: RuntimeOptions,
    chat_template: Path | None,
    progress: Progress,
    before_weights: Callable[[Frontend], object] = lambda frontend: None,
) -> LoadedModel:
    """Load a model. The result owns the artifact, even one that was passed in.

    `before_weights` runs while the CUDA driver starts, and may raise to refuse a request before the slow part.
    """
    options = replace(options, kernel_wait=start_wait())
    with ExitStack() as on_failure:
        if isinstance(model, Artifact):
            artifact = model
        else:
            artifact = Artifact.open(resolve(model, progress, needs_of(options)), options.mmproj)
        on_failure.enter_context(artifact)
        with driver_starting(options.placement.backend):
            frontend = Frontend.of(artifact, chat_template, options)
            before_weights(frontend)
        runtime = Runtime(artifact, options, frontend.tokenizer.tokenizer_size, progress)
        on_failure.pop_all()
    return LoadedModel(artifact, frontend, runtime)
