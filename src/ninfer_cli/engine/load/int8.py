"""Decides whether prefill takes INT8 GEMMs where neither a flag nor the model's file says."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import cache_folder, read_text, replacing
from ninfer_cli.base.json import parse_json
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.gpu.device import Card, Device
from ninfer_cli.gpu.profile.entry import hardware_class
from ninfer_cli.ops.cuda.gemm.scaled import INT8, w8a8_codec
from ninfer_cli.ops.cuda.gemm.speedup import int8_speedup

MIN_SPEEDUP = 1.5
SCHEMA_VERSION = 1
MAX_BYTES = 4096

log = logging.getLogger("ninfer")


def card_decides_int8(options: RuntimeOptions, artifact: Artifact, card: Card) -> bool:
    """An embedding model keeps 16 bits, as its vectors are compared with stored ones and with other batches'."""
    undecided = options.numerics.prefill_a8 is None and artifact.leaves_a8_open and artifact.pooling is None
    return undecided and options.device_profile != "off" and w8a8_codec(card) is INT8


def has_fast_int8(options: RuntimeOptions, artifact: Artifact, card: Card, open_device: Callable[[], Device]) -> bool:
    """Each class of card is measured once, on a separate device, so that later starts decide alike."""
    if not card_decides_int8(options, artifact, card):
        return False
    speedup = None if options.device_profile == "calibrate" else _stored(card)
    if speedup is None:
        try:
            with closing(open_device()) as device:
                speedup = int8_speedup(device, time.perf_counter)
        except NinferError as error:
            log.warning("prefilling at 16 bits, as INT8 could not be timed on the %s: %s", card.name, error)
            return False
        _store(card, speedup)
        if speedup >= MIN_SPEEDUP:
            log.info("the %s prefills %.1f times as fast at 8 bits; --no-prefill-a8 keeps 16", card.name, speedup)
    return speedup >= MIN_SPEEDUP


def _path(card: Card) -> Path:
    return cache_folder() / "int8" / f"{hardware_class(card)}.json"


def _stored(card: Card) -> float | None:
    """A file that is absent or cannot be read gives None."""
    with suppress(NinferError):
        match parse_json(read_text(_path(card), MAX_BYTES), "the file", finite=True):
            case {"schema_version": version, "speedup": float(speedup)} if version == SCHEMA_VERSION:
                return speedup
    return None


def _store(card: Card, speedup: float) -> None:
    try:
        with replacing(_path(card)) as file:
            file.write(json.dumps({"schema_version": SCHEMA_VERSION, "speedup": speedup}).encode())
    except NinferError as error:
        log.warning("every start will time INT8 again, unless --prefill-a8 or --no-prefill-a8 is given: %s", error)
