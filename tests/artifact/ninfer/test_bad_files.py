"""Every bad file ends in one line that names the cause."""

import copy
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.drafters import drafter_weights
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.hf.dflash import MismatchError, dflash_config
from ninfer_cli.artifact.summary import summarise
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError, UnsupportedError
from tests.artifact.tools import CONFIG, DFLASH2, decode_all, edit_directory, join_file, split_file, write_model
from tests.support.checkpoints import LLAMA, QWEN

HEAD = "text/output_head"
HEAD_SHAPE = 320, 128
QUICK = settings(max_examples=150)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.integers(2**31, 2**70)
    | st.floats()
    | st.text("a/.\n\0", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["object", "parts", "a"]), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("sound") / "model.ninfer").read_bytes()


@pytest.fixture
def path(tmp_path, sound):
    (tmp_path / "model.ninfer").write_bytes(sound)
    return tmp_path / "model.ninfer"


def refusal(action, *arguments):
    with pytest.raises(NinferError) as raised:
        action(*arguments)
    assert str(raised.value).isprintable()
    return str(raised.value)


def place(document, keys, value):
    for key in keys[:-1]:
        document = document[key]
    document[keys[-1]] = value


def routes(node, start=()):
    """The way to every value in a document."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield (*start, key)
        yield from routes(child, (*start, key))


BYTES = {
    "empty": (lambda data: b"", "cut short"),
    "cut in the header": (lambda data: data[:20], "cut short"),
    "cut in the directory": (lambda data: data[:500], "cut short"),
    "one byte short": (lambda data: data[:-1], "cut short"),
    "one byte long": (lambda data: data + b"\0", "corrupt"),
    "v1": (lambda data: b"NINFER\0\1" + data[8:16], "version 1 file, and only version 3"),
    "v2": (lambda data: b"NINFER\0\2" + data[8:], "version 2 file, and only version 3"),
    "v4": (lambda data: b"NINFER\0\4" + data[8:], "version 4 file, and only version 3 is supported; upgrade"),
    "lfs": (lambda data: b"version 1\noid sha256:0\n", "Git LFS pointer"),
    "web page": (lambda data: b"<html>", "not a .ninfer model"),
    "continuation": (lambda data: b"NINPRT" + data[6:], "it is a continuation"),
    "no directory": (lambda data: data[:8] + bytes(8) + data[16:], "not valid JSON"),
    "huge directory": (lambda data: data[:8] + struct.pack("<Q", 2**63) + data[16:], "past the limit"),
    "not UTF-8": (lambda data: data[:40] + b"\xff" + data[41:], "not UTF-8"),
    "array": (lambda data: join_file(b"[]", b""), "must be an object"),
    "duplicate key": (lambda data: join_file(b'{"a":1,"b":1,"a":2}', b""), "'a' twice"),
    "NaN": (lambda data: join_file(b'{"a":NaN}', b""), "not finite"),
    "overflow": (lambda data: join_file(b'{"a":1e999}', b""), "not finite"),
    "endless number": (lambda data: join_file(b"9" * 100_000, b""), "too many digits"),
    "deep": (lambda data: join_file(b"[" * 65 + b"]" * 65, b""), "nested more than 64"),
    "very deep": (lambda data: join_file(b"[" * 1_000_000, b""), "nested more than 64"),
}


@pytest.mark.parametrize("case", BYTES)
def test_bad_bytes(path, sound, case):
    damage, words = BYTES[case]
    path.write_bytes(damage(sound))
    message = refusal(Artifact.open, path)
    assert words in message
    assert str(path) in message


@pytest.mark.parametrize(
    ("keys", "value", "words"),
    [
        (["extra"], 1, "unknown key 'extra'"),
        (["objects"], [], "non-empty array"),
        (["components"], {}, "no 'text' component"),
        (["components", "text", "config"], [], "must be an object"),
        (["components", "text", "target"], "mtp", "not a component"),
        (["components", "text", "resources", "x"], "weight/000000", "not a resource"),
        (["objects", -1, "id"], "weight/000000", "listed twice"),
        (["objects", -1, "kind"], "blob", "unknown kind 'blob'"),
        (["objects", -1, "offset"], 0, "starts before"),
        (["objects", -1, "offset"], 2**63, "past the payload"),
        (["objects", -1, "offset"], 2**64, "must be an integer"),
        (["objects", -1, "bytes"], 256.0, "must be an integer"),
        (["objects", -1, "bytes"], True, "must be an integer"),
        (["objects", -1, "shape"], [2**60, 2**60], "its shape and format need"),
        (["objects", -1, "shape"], [320, 0], "must be an integer"),
        (["objects", -1, "shape"], [320 * 128], "cannot hold"),
        (["objects", -1, "shape"], [1] * 17, "more than 16 dimensions"),
        (["objects", -1, "divisors"], 2, "cannot hold"),
        (["bindings", HEAD], {"object": "a\nb"}, "not a tensor"),
        (["bindings", HEAD], {"parts": [{"object": "weight/000001", "range": [0, 129]}]}, "not a run within"),
        (["bindings", HEAD], {"parts": [{"object": "weight/000001", "range": [5, 5]}]}, "not a run within"),
        (["uses", 0, "parameter"], "nothing", "not a binding"),
        (["uses", 0, "activation_policy"], "AllowA1", "unknown policy"),
        (["uses", 0, "parameter"], "text/layers/0/gdn/key", "listed twice"),
        (["files", 0, "path"], "model.ninfer", "must be null"),
        (["files", 0, "payload_bytes"], 2**62, "cut short"),
    ],
)
def test_bad_directories(path, keys, value, words):
    edit_directory(path, lambda directory: place(directory, keys, value))
    assert words in refusal(Artifact.open, path)


@pytest.mark.parametrize("name", ["../other", "/other", "a\\b", "..", "", "a\ud800", None])
def test_a_continuation_must_lie_beside_the_entry(path, name):
    edit_directory(path, lambda directory: directory["files"].append({"path": name, "payload_bytes": 1}))
    assert "the path of file 1" in refusal(Artifact.open, path)


def test_what_is_no_file(tmp_path):
    assert "No such file" in refusal(Artifact.open, tmp_path / "absent")
    assert "not a regular file" in refusal(Artifact.open, tmp_path)


def test_a_missing_part_is_missed_only_by_what_it_holds(tmp_path):
    path = write_model(tmp_path / "model.ninfer", file_limit=100_000)
    last = max(tmp_path.iterdir())
    last.unlink()
    with Artifact.open(path) as artifact:
        assert artifact.parameter("text/token_embedding", HEAD_SHAPE).decode().any()
        assert f"{last} is missing" in refusal(artifact.parameter, HEAD, HEAD_SHAPE)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data[:8] + b"\2" + data[9:], "is not part 1"),
        (lambda data: data[:16] + bytes(16) + data[32:], "is not part 1"),
    ],
)
def test_a_bad_part(tmp_path, damage, words):
    path = write_model(tmp_path / "model.ninfer", file_limit=100_000)
    part = tmp_path / "model.ninfer.part-0001"
    part.write_bytes(damage(part.read_bytes()))
    assert words in refusal(Artifact.open, path)


def test_a_file_that_shrinks_while_open(path):
    with Artifact.open(path) as artifact:
        path.write_bytes(b"")
        assert "became shorter" in refusal(artifact.parameter(HEAD, HEAD_SHAPE).decode)


@pytest.mark.parametrize(
    ("keys", "value", "words"),
    [
        (["objects", -1, "format"], "gguf_tq1_0", "format 'gguf_tq1_0'"),
        (["objects", -1, "layout"], "gguf_blocks_v1", "layout 'gguf_blocks_v1'"),
        (["objects", -1, "layout"], "tiled_v9", "layout 'tiled_v9'"),
        (["uses", -1, "auxiliaries"], {"hadamard_signs": {"object": "weight/000001"}}, "auxiliary 'hadamard_signs'"),
        (["uses", -1, "auxiliaries"], {"novel": {"object": "weight/000001"}}, "auxiliary 'novel'"),
        (["bindings", HEAD], {"object": "weight/000001"}, "has the shape [128], but the config asks for [320, 128]"),
        (["bindings", HEAD], {"parts": [{"object": "weight/000001", "range": [0, 9]}]}, "has 9 values"),
    ],
)
def test_one_unusable_parameter_spoils_no_other(path, keys, value, words):
    edit_directory(path, lambda directory: place(directory, keys, value))
    with Artifact.open(path) as artifact:
        assert artifact.parameter("text/token_embedding", HEAD_SHAPE).decode().any()
        assert words in refusal(artifact.parameter, HEAD, HEAD_SHAPE)


def test_what_a_file_lacks(path):
    edit_directory(path, lambda directory: place(directory, ["objects", 0, "encoding"], "zstd"))
    with Artifact.open(path) as artifact:
        assert "lacks the parameter mtp/final_norm" in refusal(artifact.parameter, "mtp/final_norm", (128,))
        assert "no mtp component" in refusal(artifact.config, "mtp")
        assert "encoding 'zstd'" in refusal(artifact.resource, "tokenizer.json")


def test_any_change_to_a_directory_is_read_or_refused(path, sound):
    directory, payload = split_file(sound)
    # The config's types are for the model to check.
    targets = [keys for keys in routes(directory) if "config" not in keys]

    @QUICK
    @given(st.sampled_from(targets), VALUES)
    def check(keys, value):
        changed = copy.deepcopy(directory)
        place(changed, keys, value)
        path.write_bytes(join_file(changed, payload))
        try:
            with Artifact.open(path) as artifact:
                summarise(artifact)
                shapes = [values.shape for values in decode_all(artifact).values()]
        except NinferError as error:
            message = str(error)
        else:
            assert shapes == [weight.shape for weight in text_weights(CONFIG)]
            return
        assert message.isprintable()

    check()


@pytest.mark.parametrize("config", [LLAMA, QWEN], ids=["llama", "qwen"])
def test_any_change_to_a_checkpoint_config_is_understood_or_refused(config):
    extra = [("text_config",), ("head_dim",), ("hidden_act",), ("eos_token_id",), ("full_attention_interval",)]

    @QUICK
    @given(st.sampled_from([*routes(config), *extra]), VALUES)
    def check(keys, value):
        changed = copy.deepcopy(config)
        place(changed, keys, value)
        try:
            model = text_weights(artifact_config(changed))
        except (MalformedError, UnsupportedError) as error:
            message = str(error)
        else:
            assert all(type(size) is int and size > 0 for weight in model for size in weight.shape)
            return
        assert message.isprintable()

    check()


def test_any_change_to_a_dflash_config_is_understood_or_refused():
    @QUICK
    @given(st.sampled_from([*routes(DFLASH2), ("rope_parameters",), ("hidden_act",)]), VALUES)
    def check(keys, value):
        changed = copy.deepcopy(DFLASH2)
        place(changed, keys, value)
        try:
            model = drafter_weights(*dflash_config(changed, CONFIG), CONFIG)
        except (MalformedError, UnsupportedError, MismatchError) as error:
            message = str(error)
        else:
            assert all(type(size) is int and size > 0 for weight in model for size in weight.shape)
            return
        assert message.isprintable()

    check()
