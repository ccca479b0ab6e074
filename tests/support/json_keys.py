"""Lists a JSON document's keys, so that a test can pin those that programs rely on."""


def json_keys(value, path=""):
    """Map each object's path to its sorted keys. The first item of a list stands for them all."""
    if isinstance(value, list) and value:
        return json_keys(value[0], path)
    if not isinstance(value, dict):
        return {}
    found = {path: " ".join(sorted(value))}
    for key, member in value.items():
        found |= json_keys(member, f"{path}/{key}")
    return found
