"""An artifact's directory as a JSON document."""

from typing import Any

from ninfer_cli.artifact.ninfer.directory import Binding, Component, Directory, PayloadLayout, Use


def directory_json(directory: Directory, placement: PayloadLayout) -> dict[str, Any]:
    """The document that `parse_directory` reads."""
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
