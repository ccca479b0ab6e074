"""Converts an artifact's directory from JSON, with checks, and to JSON."""

from collections.abc import Mapping
from math import prod
from typing import Any

from ninfer_cli.artifact.ninfer.directory import (
    Binding,
    Component,
    Directory,
    PayloadLayout,
    TensorRecord,
    Use,
    ValueRange,
)
from ninfer_cli.artifact.quant.formats import ALIGNMENT, find_format
from ninfer_cli.base.json import parse_json
from ninfer_cli.base.memory import gc_paused
from ninfer_cli.base.validate import (
    MalformedError,
    as_file_name,
    as_id,
    as_list,
    as_mapping,
    as_record,
    as_size,
    quoted,
)

MAX_DIMENSIONS = 16
POLICIES = ("A16Only", "AllowA8", "AllowA4")
_OBJECT_KEYS = ("id", "kind", "offset", "bytes")


@gc_paused()
def parse_directory(data: bytes) -> tuple[Directory, PayloadLayout]:
    """Check a directory against every rule that needs no model config. Raises `MalformedError`."""
    required = ("components", "objects", "bindings", "uses", "files")
    document = parse_json(data, "the directory", finite=True, surrogates="keep")
    root = as_record(document, "the directory", required, ("metadata", "provenance"))
    files = _files(root["files"])
    tensors, encodings, extents = _objects(root["objects"], sum(size for _, size in files))
    bindings = {
        as_id(name, "a binding's key"): _binding(value, f"binding {quoted(name)}", tensors)
        for name, value in as_mapping(root["bindings"], "'bindings'").items()
    }
    directory = Directory(
        components=_components(root["components"], encodings),
        tensors=tensors,
        encodings=encodings,
        bindings=bindings,
        uses=_uses(root["uses"], bindings, tensors),
        metadata=as_mapping(root.get("metadata", {}), "'metadata'"),
        provenance=as_mapping(root.get("provenance", {}), "'provenance'"),
    )
    return directory, PayloadLayout(extents, files)


def _files(value: object) -> tuple[tuple[str | None, int], ...]:
    files: dict[str | None, int] = {}
    for index, item in enumerate(as_list(value, "'files'")):
        record = as_record(item, f"file {index}", ("path", "payload_bytes"))
        if index == 0 and record["path"] is not None:
            raise MalformedError("the path of file 0 must be null")
        name = as_file_name(record["path"], f"the path of file {index}") if index else None
        if name in files:
            raise MalformedError(f"the file {quoted(name)} is listed twice")
        files[name] = as_size(record["payload_bytes"], f"the size of file {index}")
    return tuple(files.items())


def _objects(
    value: object, payload_bytes: int
) -> tuple[dict[str, TensorRecord], dict[str, str], dict[str, tuple[int, int]]]:
    tensors, encodings = {}, {}
    extents: dict[str, tuple[int, int]] = {}
    end = 0
    for item in as_list(value, "'objects'"):
        record = as_mapping(item, "an entry of 'objects'")
        id = as_id(record.get("id"), "an object's id")
        what = f"object {quoted(id)}"
        offset = as_size(record.get("offset"), f"the offset of {what}", least=0)
        size = as_size(record.get("bytes"), f"the size of {what}")
        if id in extents:
            raise MalformedError(f"{what} is listed twice")
        if offset < end:
            raise MalformedError(f"{what} starts before the end of the object before it")
        end = offset + size
        if end > payload_bytes:
            raise MalformedError(f"{what} ends past the payload")
        extents[id] = offset, size
        if record.get("kind") == "tensor":
            tensors[id] = _tensor(record, what)
        elif record.get("kind") == "resource":
            as_record(record, what, (*_OBJECT_KEYS, "encoding"))
            encodings[id] = as_id(record["encoding"], f"the encoding of {what}")
        else:
            raise MalformedError(f"{what} is of the unknown kind {quoted(record.get('kind'))}")
    return tensors, encodings, extents


def _tensor(record: dict[str, Any], what: str) -> TensorRecord:
    as_record(record, what, (*_OBJECT_KEYS, "shape", "format", "layout"), ("divisors",))
    dimensions = as_list(record["shape"], f"the shape of {what}", may_be_empty=True)
    if len(dimensions) > MAX_DIMENSIONS:
        raise MalformedError(f"{what} has more than {MAX_DIMENSIONS} dimensions")
    if record["offset"] % ALIGNMENT:
        raise MalformedError(f"{what} does not start at a multiple of {ALIGNMENT}")
    tensor = TensorRecord(
        shape=tuple(as_size(size, f"a dimension of {what}") for size in dimensions),
        format=as_id(record["format"], f"the format of {what}"),
        layout=as_id(record["layout"], f"the layout of {what}"),
        bytes=record["bytes"],
        divisors=as_size(record.get("divisors", 1), f"the divisor count of {what}"),
    )
    if format := find_format(tensor.format, tensor.layout):
        if not format.holds(tensor.shape, tensor.divisors):
            raise MalformedError(f"{what} has a shape or divisor count that {format.name} cannot hold")
        if (size := format.size(tensor.shape, tensor.divisors)) != tensor.bytes:
            raise MalformedError(f"{what} has {tensor.bytes:,} bytes, but its shape and format need {size:,}")
    return tensor


def _reference(value: object, what: str, known: Mapping[str, object], kind: str) -> str:
    if not isinstance(value, str) or value not in known:
        raise MalformedError(f"{what} refers to {quoted(value)}, which is not a {kind} of this file")
    return value


def _binding(value: object, what: str, tensors: Mapping[str, TensorRecord]) -> Binding:
    if "object" in as_mapping(value, what):
        return _reference(as_record(value, what, ("object",))["object"], what, tensors, "tensor")
    runs = []
    for item in as_list(as_record(value, what, ("parts",))["parts"], what):
        part = as_record(item, what, ("object", "range"))
        id = _reference(part["object"], what, tensors, "tensor")
        match part["range"]:
            case [begin, end] if type(begin) is type(end) is int and 0 <= begin < end <= prod(tensors[id].shape):
                runs.append(ValueRange(id, begin, end))
            case other:
                raise MalformedError(f"{what} has the range {quoted(other)}, which is not a run within {quoted(id)}")
    return tuple(runs)


def _uses(value: object, bindings: Mapping[str, Binding], tensors: Mapping[str, TensorRecord]) -> tuple[Use, ...]:
    uses: dict[tuple[str, str], Use] = {}
    for item in as_list(value, "'uses'", may_be_empty=True):
        record = as_record(item, "a use", ("parameter", "input"), ("activation_policy", "auxiliaries"))
        parameter = _reference(record["parameter"], "a use", bindings, "binding")
        input = as_id(record["input"], "the input of a use")
        policy = record.get("activation_policy")
        if policy is not None and policy not in POLICIES:
            raise MalformedError(f"the use of {quoted(parameter)} has the unknown policy {quoted(policy)}")
        if (parameter, input) in uses:
            raise MalformedError(f"the use of {quoted(parameter)} on {quoted(input)} is listed twice")
        auxiliaries = {
            role: _binding(binding, f"auxiliary {quoted(role)} of {quoted(parameter)}", tensors)
            for role, binding in as_mapping(record.get("auxiliaries", {}), "the auxiliaries of a use").items()
        }
        uses[parameter, input] = Use(parameter, input, policy, auxiliaries)
    return tuple(uses.values())


def _components(value: object, encodings: Mapping[str, str]) -> dict[str, Component]:
    records = as_mapping(value, "'components'")
    if "text" not in records:
        raise MalformedError("there is no 'text' component")
    components = {}
    for id, item in records.items():
        what = f"component {quoted(id)}"
        optional = ("target", "resources", "proposal") if id == "text" else ("target", "resources")
        record = as_record(item, what, ("config",), optional)
        roles = as_mapping(record.get("resources", {}), f"the resources of {what}")
        components[as_id(id, "a component's key")] = Component(
            config=as_mapping(record["config"], f"the config of {what}"),
            resources={role: _reference(target, what, encodings, "resource") for role, target in roles.items()},
            target=_reference(record["target"], what, records, "component") if "target" in record else None,
            proposal=as_mapping(record["proposal"], "the proposal") if "proposal" in record else None,
        )
    return components


def directory_json(directory: Directory, placement: PayloadLayout) -> dict[str, Any]:
    """Build the document that `parse_directory` reads."""
    return {
        "components": {id: _component_json(component) for id, component in directory.components.items()},
        "objects": [_object_json(directory, id, *extent) for id, extent in placement.extents.items()],
        "bindings": {name: _binding_json(binding) for name, binding in directory.bindings.items()},
        "uses": [_use_json(use) for use in directory.uses],
        "files": [{"path": name, "payload_bytes": size} for name, size in placement.files],
        "metadata": dict(directory.metadata),
        "provenance": dict(directory.provenance),
    }


def _present(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value}


def _component_json(component: Component) -> dict[str, object]:
    optional = _present(resources=dict(component.resources), target=component.target, proposal=component.proposal)
    return {"config": dict(component.config), **optional}


def _object_json(directory: Directory, id: str, offset: int, size: int) -> dict[str, object]:
    if id in directory.encodings:
        return {"id": id, "kind": "resource", "encoding": directory.encodings[id], "offset": offset, "bytes": size}
    tensor = directory.tensors[id]
    record = {"id": id, "kind": "tensor", "shape": list(tensor.shape), "format": tensor.format, "layout": tensor.layout}
    return {**record, "offset": offset, "bytes": size, **({"divisors": tensor.divisors} if tensor.divisors > 1 else {})}


def _binding_json(binding: Binding) -> dict[str, object]:
    if isinstance(binding, str):
        return {"object": binding}
    return {"parts": [{"object": id, "range": [begin, end]} for id, begin, end in binding]}


def _use_json(use: Use) -> dict[str, object]:
    auxiliaries = {role: _binding_json(binding) for role, binding in use.auxiliaries.items()}
    return _present(parameter=use.parameter, input=use.input, activation_policy=use.policy, auxiliaries=auxiliaries)
