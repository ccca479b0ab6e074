"""`ninfer serve`: how it loads a model, tunes the interpreter and exits."""

import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.progress import Progress
from ninfer_cli.cli import EXIT_INTERRUPTED
from ninfer_cli.cli.flags.server import ReplicaFlags, RouterFlags
from ninfer_cli.cli.flags.speculation import synthetic_drafters
from ninfer_cli.cli.terminal.console import log, progress_bars
from ninfer_cli.cli.terminal.fetching import can_ask, model_file
from ninfer_cli.engine.load.model import load_model
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.gpu.driver import installed_cuda_version
from ninfer_cli.ops.reference import ReferenceBackend
from ninfer_cli.server.base_server import BaseServer, EngineError
from ninfer_cli.server.http.access import is_loopback
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.served_model import Loaded
from ninfer_cli.server.server import Load, Server

EXIT_ENGINE_FAILED = 2
SWITCH_SECONDS = 0.0002
"""The longest that the engine waits for the GIL after each call to the driver. Python's default is a whole step."""
_GPU_MODULES = ("ops.cuda.backend", "engine.autotune.startup", "engine.load.layer_split")


@dataclass(frozen=True)
class Setup:
    """What the flags of `ninfer serve` ask for."""

    model: str
    """The MODEL, or the name after `--synthetic`. It is empty for a router of several models."""
    synthetic: bool
    template: Path | None
    runtime: RuntimeOptions
    options: ServerOptions
    replication: ReplicaFlags
    router: RouterFlags


def serve(setup: Setup) -> None:
    options, replication = setup.options, setup.replication

    def loader(fetch_now: bool) -> Load:
        source = setup.model
        if fetch_now and not setup.synthetic:
            with progress_bars() as show:
                source = str(model_file(source, setup.runtime, show).absolute())
        return partial(load_for_server, source, setup.synthetic, setup.template, setup.runtime)

    if replication.replicas is None:
        run_server(
            Server(options, loader(fetch_now=can_ask())), options
        )  # A question must come before the server starts.
        return
    from ninfer_cli.server.replicas.deployment import deploy
    from ninfer_cli.server.replicas.placement import ReplicaPlacement
    from ninfer_cli.server.replicas.router import Router

    placement = ReplicaPlacement.of(replication.replicas, replication.ray_address, setup.runtime)
    load = loader(fetch_now=placement.address is None)  # Fail or download before a cluster is started.
    with progress_bars() as show:
        run_server(Router(options, placement.count, partial(deploy, placement, load), show), options)


def run_server(server: BaseServer, options: ServerOptions) -> None:
    if options.api_key is None and not is_loopback(options.host):
        log.warning("anyone who can reach %s can use it; --api-key would stop that", server.url)
    try:
        server.run_until_stopped()
    except EngineError as error:
        _leave_now(f"error: {error}", EXIT_ENGINE_FAILED)
    except KeyboardInterrupt:
        _leave_now("interrupted", EXIT_INTERRUPTED)
    if server.engine.is_alive():
        _leave_now("stopped", 0)
    log.info("stopped")


@contextmanager
def load_for_server(
    model: str,
    synthetic: bool,
    template: Path | None,
    options: RuntimeOptions,
    tell_clients: Progress,
    wait_for_room: Callable[[], None] = lambda: None,
) -> Iterator[Loaded]:
    def before_weights(frontend: Frontend) -> None:
        frontend.warm_up()
        wait_for_room()

    with ExitStack() as opened:
        with progress_bars() as show:

            def progress(phase: str, done: int, total: int, unit: str) -> None:
                tell_clients(phase, done, total, unit)
                show(phase, done, total, unit)

            source = synthetic_for(model, options) if synthetic else model
            loaded = opened.enter_context(closing(load_model(source, options, template, progress, before_weights)))
            runtime = loaded.runtime
            progress("warming up", 0, 1, "steps")
            runtime.warm_up()
            progress("warming up", 1, 1, "steps")
        gc.collect()
        gc.freeze()  # Otherwise each full collection walks all that was loaded, and stalls every stream.
        sys.setswitchinterval(SWITCH_SECONDS)
        yield Loaded(
            loaded.artifact, loaded.frontend, runtime, on_gpu=not isinstance(runtime.backend, ReferenceBackend)
        )


def synthetic_for(name: str, options: RuntimeOptions) -> Artifact:
    drafters = synthetic_drafters(name, options.speculation)
    return synthetic_artifact(name, drafters=drafters, vision=options.vision is not None)


def preload(for_gpu: bool) -> None:
    """Import what `load_for_server` would import late. It starts neither the driver nor a context."""
    if for_gpu and installed_cuda_version():
        for module in _GPU_MODULES:
            importlib.import_module(f"ninfer_cli.{module}")


def _leave_now(message: str, code: int) -> NoReturn:
    """Exit without the interpreter's clean-up, which may wait for ever on a GPU that is hung."""
    with suppress(OSError):
        print(f"ninfer: {' '.join(message.splitlines())}", file=sys.stderr, flush=True)
    os._exit(code)
