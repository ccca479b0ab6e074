"""`ninfer serve` with several models, or one that is unloaded when idle: what is offered, with which flags."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.commands.serve_process import Setup, load_for_server, preload, run_server, synthetic_for
from ninfer_cli.cli.config.file import ConfigEntry
from ninfer_cli.cli.config.preset import EVERY_MODEL, Section, read_preset
from ninfer_cli.cli.flags.server import RouterFlags
from ninfer_cli.cli.terminal.console import log, progress_bars
from ninfer_cli.cli.terminal.fetching import model_file
from ninfer_cli.engine.load.budget import needs_of
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.server.router.offer import Offer, id_named
from ninfer_cli.server.router.server import ModelRouter, Routing
from ninfer_cli.server.router.sources import folder_files, held_files

SetupWith = Callable[[list[list[ConfigEntry]]], Setup]
"""Reads the command line again, over these sections of a preset."""


def serve_one(setup: Setup) -> None:
    path = None if setup.synthetic else _fetched(setup)
    id = setup.options.model_id or setup.model
    if path and not setup.options.model_id:
        with Artifact.open(path) as artifact:
            id = artifact.name
    offer = _offer(id, path, setup, load_on_startup=True)
    routing = Routing(lambda: [offer], _preload_for([setup]), 1, setup.router.models_autoload, one_model=True)
    run_server(ModelRouter(setup.options, routing), setup.options)


def serve_several(setup: Setup, setup_with: SetupWith) -> None:
    flags = setup.router
    offers = Offers(flags, setup_with)
    first = offers.find()
    if not first and flags.models_dir:
        log.info("%s holds no .ninfer or .gguf model yet; one that is put there is served at once", flags.models_dir)
    elif not first:
        log.info("there is no model yet; one that `ninfer pull smollm2-135m` fetches is served at once")
    if (wanted := sum(offer.load_on_startup for offer in first)) > flags.models_max > 0:
        raise NinferError(f"load-on-startup is set for {wanted} models; raise --models-max from {flags.models_max}")
    if flags.models_max != 1 and any(map(_fills_the_gpu, offers.setups)):
        log.warning("a model without --kv-capacity may fill the GPU, and leave no memory for those loaded after it")
    options = replace(setup.options, max_request_mib=max(each.options.max_request_mib for each in offers.setups))
    routing = Routing(offers.find, _preload_for(offers.setups), flags.models_max, flags.models_autoload)
    run_server(ModelRouter(options, routing), options)


class Offers:
    """The preset is read and checked once, and the models that it names are fetched then. Files are found each time."""

    def __init__(self, flags: RouterFlags, setup_with: SetupWith) -> None:
        folder = flags.models_dir
        if folder and not (os.path.isdir(folder) and os.access(folder, os.R_OK | os.X_OK)):
            raise NinferError(f"{folder} is no folder that can be read; give --models-dir one that holds models")
        self._find_files = partial(folder_files, folder.absolute()) if folder else held_files
        self._sections = read_preset(flags.models_preset) if flags.models_preset else {EVERY_MODEL: Section("")}
        self._every = self._sections.pop(EVERY_MODEL)
        self._common = self._setup(self._every, setup_with, [])
        self._setups: dict[str, Setup] = {}
        self._own_files: dict[str, Path | None] = {}
        self._ids: dict[str, str] = {}
        """For each section that names no model, the id of the file that it is about."""
        files = self._find_files()
        found = [_offer(id, path, self._common) for id, path in files.items()]
        for name, section in self._sections.items():
            if section.source:
                self._setups[name] = setup = self._setup(section, setup_with, [section.entries])
                try:
                    self._own_files[name] = None if setup.synthetic else _fetched(setup)
                except NinferError as error:
                    raise NinferError(f"{section.source.origin}: {error}") from None
            elif id := id_named(name, found):
                model = ConfigEntry("model", str(files[id]), section.origin)  # A profile goes by it.
                self._ids[name], self._setups[name] = id, self._setup(section, setup_with, [[model, *section.entries]])
            else:
                place = folder or "`ninfer list`"
                raise NinferError(f"{section.origin}: {place} has no model {name}; add 'model = FILE' to this section")

    @property
    def setups(self) -> list[Setup]:
        return [self._common, *self._setups.values()]

    def find(self) -> list[Offer]:
        files = self._find_files()
        paths = self._own_files | {name: files[id] for name, id in self._ids.items() if id in files}
        taken = {*self._ids.values(), *self._sections, *(name for s in self._sections.values() for name in s.aliases)}
        at_start = bool(self._every.load_on_startup)
        offers = [_offer(id, files[id], self._common, at_start) for id in files if id not in taken]
        for name, path in paths.items():
            section = self._sections[name]
            own_start = at_start if section.load_on_startup is None else section.load_on_startup
            aliases = dict.fromkeys([*section.aliases, *({self._ids.get(name, name)} - {name})])
            offers.append(replace(_offer(name, path, self._setups[name], own_start), aliases=tuple(aliases)))
        return offers

    def _setup(self, section: Section, setup_with: SetupWith, layers: list[list[ConfigEntry]]) -> Setup:
        try:
            return setup_with([self._every.entries, *layers])
        except NinferError as error:
            has_place = str(error).startswith(self._every.origin.rpartition(", ")[0] or self._every.origin)
            raise (error if has_place else NinferError(f"{section.origin}: {error}")) from None


def _offer(id: str, path: Path | None, setup: Setup, load_on_startup: bool = False) -> Offer:
    modified = 0.0
    with suppress(OSError):
        modified = path.stat().st_mtime if path else 0
    return Offer(
        id,
        path,
        modified,
        setup.options,
        setup.runtime,
        setup.template,
        open=partial(Artifact.open, path, setup.runtime.mmproj)
        if path
        else partial(synthetic_for, setup.model, setup.runtime),
        load=partial(load_for_server, str(path or setup.model), setup.synthetic, setup.template, setup.runtime),
        idle_seconds=setup.router.unload_idle_seconds,
        load_on_startup=load_on_startup,
    )


def _preload_for(setups: list[Setup]) -> Callable[[], None]:
    return partial(preload, any(setup.runtime.placement.backend != "cpu" for setup in setups))


def _fills_the_gpu(setup: Setup) -> bool:
    return setup.runtime.placement.backend != "cpu" and setup.runtime.kv_capacity is None


def _fetched(setup: Setup) -> Path:
    """The model's file, as a plain server would find or fetch it.

    Choosing a quant opens the GPU. That is left to a fork, or the router would keep a CUDA context and its memory.
    """
    if needs_of(setup.runtime).measure is None or os.path.isfile(setup.model):
        return _fetch(setup.model, setup.runtime)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _begin_fork) as fork:
        return fork.submit(_fetch, setup.model, setup.runtime).result()


def _fetch(model: str, options: RuntimeOptions) -> Path:
    with progress_bars() as show:
        return model_file(model, options, show).absolute()


def _begin_fork() -> None:
    """Let it ask the terminal before a download, and end with the router."""

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    if os.isatty(0):
        sys.stdin = os.fdopen(0, closefd=False)
    threading.Thread(target=follow, daemon=True).start()
