"""Merges presets, config files and the command line into one value for each flag, and refuses contradictions."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import eq, ne

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.config.file import ConfigEntry
from ninfer_cli.cli.config.ninfer_compat import Foreign, missing_family

MODEL = "model"
LIKENESS = 0.7
"""How similar a flag must be to an unknown one to be suggested, as difflib measures it."""
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Flag:
    """What one spelling means. `name` is the flag's main spelling, without its leading dashes."""

    name: str
    switch: bool | None = None
    """The state that this spelling sets, or None if it takes a value."""
    repeatable: bool = False
    foreign: Foreign | None = None


@dataclass(frozen=True)
class Setting:
    flag: Flag
    values: tuple[str | bool, ...]
    origin: str | None = None
    """The file and line, or None for the command line."""

    def __str__(self) -> str:
        name, value = self.flag.name, self.values[0]
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no-{name}"
        return "--api-key" if name == "api-key" else f"--{name} {value}"

    def error(self, message: str) -> NinferError:
        return _error(self.origin, message)


Layer = dict[str, Setting]
_Test = Callable[[str | bool], bool]
_SET, _OFF, _NONE = partial(ne, False), partial(eq, False), partial(eq, "none")
_CONTRADICTIONS: tuple[tuple[str, _Test, str, _Test], ...] = (
    ("prompt", _SET, "messages", _SET),
    ("text", _SET, "corpus", _SET),
    ("text", _SET, "quick", _SET),
    ("thinking", _OFF, "reasoning-effort", partial(ne, "none")),
    ("thinking", _SET, "reasoning-effort", _NONE),
    ("thinking", _OFF, "thinking-budget", _SET),
    ("reasoning-effort", _NONE, "thinking-budget", _SET),
    ("thinking", _OFF, "default-reasoning-effort", partial(ne, "none")),
    *(("replicas", _SET, f"models-{name}", _SET) for name in ("dir", "preset")),
    ("replicas", _SET, "unload-idle-seconds", partial(ne, "0")),
    ("webui", _OFF, "webui-dir", _SET),
    ("allow-media-urls", _OFF, "allow-media-network", _SET),
    *(("prefix-reuse", _OFF, f"host-{name}", _SET) for name in ("cache-mib", "kv-mib", "state-slots")),
    *(("prefix-reuse", _OFF, f"disk-kv-{name}", _SET) for name in ("path", "gib", "restore")),
    *(("host-cache-mib", _SET, f"host-{name}", _SET) for name in ("kv-mib", "state-slots")),
    ("kv-capacity", partial(ne, "auto"), "kv-headroom-mib", _SET),
    *((f"{matrix}-q4", _SET, f"{matrix}-q6", _SET) for matrix in ("embedding", "lm-head")),
    ("device", _SET, "devices", _SET),
    ("device", _SET, "stage-layers", _SET),
    *(
        ("spec", _NONE, name, _SET)
        for name in ("draft-tokens", "lm-head-draft", "full-draft-head", "adaptive-mtp", "draft-model")
    ),
    *(("spec", _NONE, name, partial(ne, "0")) for name in ("ngram-draft-tokens", "lookup-ngram")),
    ("spec", partial(eq, "ngram"), "lm-head-draft", _SET),
    ("spec", partial(eq, "ngram"), "ngram-draft-tokens", partial(eq, "0")),
    ("lm-head-draft", _SET, "full-draft-head", _SET),
    *(("vision", _OFF, f"vision-{name}", _SET) for name in ("cpu", "residency", "offload", "max-merged")),
    ("vision", _OFF, "mmproj", _SET),
    ("vision-cpu", _SET, "vision-residency", partial(ne, "cpu")),
    *(("vision-offload", _SET, f"vision-{name}", _SET) for name in ("residency", "cpu")),
)
_REPLACES = {"temperature": "greedy"}
"""A later layer's key drops an earlier layer's value, though the two may stand in one layer."""


def merge(layers: Iterable[Layer]) -> Layer:
    """A later layer replaces the settings of earlier ones, and drops those that it contradicts."""
    merged: Layer = {}
    for layer in layers:
        refuse_contradictions(layer)
        dropped = {earlier.flag.name for earlier, _ in _contradictions(merged, layer)}
        dropped |= {earlier for later, earlier in _REPLACES.items() if later in layer}
        merged = {name: setting for name, setting in merged.items() if name not in dropped} | layer
    return merged


def refuse_contradictions(layer: Layer) -> None:
    for first, second in _contradictions(layer, layer):
        raise second.error(f"{first} contradicts {second}; leave one out")


def only_tunes_ninfer(setting: Setting) -> bool:
    """Whether the setting is ignored with a notice. Raises if it asks for a feature that is missing."""
    foreign = setting.flag.foreign
    if foreign and foreign.missing and setting.values[0] not in (False, foreign.neutral):
        raise setting.error(_refusal(str(setting), foreign.missing))
    return foreign is not None and not foreign.missing


def _refusal(flag: str, missing: str) -> str:
    return f"{flag} needs {missing}, which this version does not have; leave it out"


def _contradictions(one: Layer, other: Layer) -> Iterable[tuple[Setting, Setting]]:
    for pair in _CONTRADICTIONS:
        for a, a_test, b, b_test in (pair, pair[2:] + pair[:2]):
            if a in one and b in other and a_test(one[a].values[0]) and b_test(other[b].values[0]):
                yield one[a], other[b]


def layer_of(flags: Mapping[str, Flag], entries: list[ConfigEntry]) -> Layer:
    layer: Layer = {}
    for entry in entries:
        key, value, origin = entry
        if key == "version":
            continue
        if key in ("config", "help"):
            raise _error(origin, f"--{key} belongs on the command line")
        flag = Flag(MODEL) if key in (MODEL, "artifact") else look_up(flags, key, origin)
        put(layer, Setting(flag, (value if flag.switch is None else truth_of(entry) == flag.switch,), origin))
    return layer


def truth_of(entry: ConfigEntry) -> bool:
    if entry.value.lower() not in _TRUTH:
        raise _error(entry.origin, f"{entry.key} must be true or false, not {entry.value[:40]!r}")
    return _TRUTH[entry.value.lower()]


def put(layer: Layer, setting: Setting) -> None:
    """A value repeated on the command line replaces the first, as shell aliases expect."""
    flag = setting.flag
    earlier = layer.get(flag.name)
    if earlier and flag.repeatable:
        setting = Setting(flag, earlier.values + setting.values, earlier.origin)
    elif earlier and earlier.values != setting.values and (setting.origin or flag.switch is not None):
        raise setting.error(f"{earlier} contradicts {setting}; leave one out")
    layer[flag.name] = setting


def look_up(flags: Mapping[str, Flag], spelling: str, origin: str | None) -> Flag:
    if spelling in flags:
        return flags[spelling]
    shown = spelling[:60] if origin or spelling.startswith("-") else f"--{spelling[:60]}"
    if missing := missing_family(spelling):
        raise _error(origin, _refusal(shown, missing))
    usable = [key for key, flag in flags.items() if not (flag.foreign and flag.foreign.missing)]
    near = difflib.get_close_matches(spelling[:60], usable, 1, LIKENESS)
    advice = f"did you mean {'' if origin else '--'}{near[0]}?" if near else "see --help"
    raise _error(origin, f"there is no option {shown}; {advice}")


def _error(origin: str | None, message: str) -> NinferError:
    return NinferError(f"{origin}: {message}" if origin else message)
