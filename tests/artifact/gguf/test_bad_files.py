"""The GGUF header against the `gguf` package's writer and reader, and files that must get one clear line."""

import struct
from contextlib import suppress
from unittest import mock

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.gguf.header import MAX_HEADER_BYTES, EndedError, parse_header
from ninfer_cli.artifact.quant.ggml_blocks import Q2_0
from ninfer_cli.base.errors import NinferError
from ninfer_cli.model.families import read_config
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.artifact.gguf.models import Type, finish, gguf_tensors, vocabulary, write_gguf
from tests.support.terminal import Terminal

Value = gguf.GGUFValueType
SCALARS = {
    **{Value[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{Value[f"INT{bits}"]: st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{Value[f"FLOAT{bits}"]: st.floats(width=bits, allow_nan=False) for bits in (32, 64)},
    Value.BOOL: st.booleans(),
    Value.STRING: st.text(max_size=9),
}
VALUES = st.one_of(
    st.tuples(st.just(type), one | st.lists(one, min_size=1, max_size=3)) for type, one in SCALARS.items()
)
NAMES = st.text("ab.é", min_size=1, max_size=5)
TOKENS = vocabulary(320)["tokenizer.ggml.tokens"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


@pytest.fixture(scope="module")
def sound(folder):
    return {name: write_gguf(folder / "sound.gguf", name).read_bytes() for name in ("llama", "qwen35moe")}


@pytest.fixture
def refusal(monkeypatch, capsys):
    return lambda path: Terminal(monkeypatch, capsys).fails("inspect", path)


@settings(max_examples=40)
@given(
    metadata=st.dictionaries(NAMES, VALUES, max_size=5),
    shapes=st.dictionaries(NAMES, st.lists(st.integers(1, 3), min_size=1, max_size=4), min_size=1, max_size=3),
    alignment=st.sampled_from([8, 32, 256]),
)
def test_what_the_package_writes_is_read_back(folder, metadata, shapes, alignment):
    writer = gguf.GGUFWriter(folder / "any.gguf", "any")
    writer.add_custom_alignment(alignment)
    for key, (type, value) in metadata.items():
        writer.add_key_value(key, value, *((Value.ARRAY, type) if isinstance(value, list) else (type,)))
    for name, shape in shapes.items():
        writer.add_tensor(name, np.zeros(shape, np.float16))
    data = finish(writer).read_bytes()
    header = parse_header(data)
    usual = {"general.architecture": "any", "general.alignment": alignment}
    assert header.metadata == usual | {key: value for key, (_, value) in metadata.items()}
    assert [(one.name, one.shape, one.type, header.data_start + one.offset) for one in header.entries] == [
        (one.name, one.data.shape, one.tensor_type, one.data_offset) for one in gguf.GGUFReader(writer.path).tensors
    ]
    for end in range(0, header.data_start - alignment, 7):
        with pytest.raises(EndedError):
            parse_header(data[:end])


@settings(max_examples=120)
@given(name=st.sampled_from(["llama", "qwen35moe"]), data=st.data())
def test_a_damaged_header_opens_or_is_refused(folder, sound, name, data):
    whole, path = sound[name], folder / f"damaged-{name}.gguf"
    header = bytearray(whole[: parse_header(whole).data_start])
    # Most of the header is the vocabulary, and the settings come before it.
    places = st.integers(0, header.index(b"tokenizer.ggml.tokens") + 40) | st.integers(0, len(header) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), min_size=1, max_size=2)):
        header[place] = byte
    if not path.exists():
        path.write_bytes(whole)
    with path.open("r+b") as file:
        file.write(header)
    with suppress(NinferError), Artifact.open(path) as artifact:
        assert Tokenizer(artifact.resource).tokenizer_size <= read_config(artifact).vocab_size


@settings(max_examples=50)
@given(data=st.data())
def test_metadata_of_any_type_opens_or_is_refused(folder, sound, data):
    header = parse_header(sound["qwen35moe"])
    optional = "qwen35moe.rope.scaling.type", "qwen35moe.attention.recurrent_layers", "split.count"
    value = data.draw(VALUES)[1]
    for key in data.draw(st.lists(st.sampled_from([*header.metadata, *optional]), min_size=1, max_size=2)):
        header.metadata[key] = value
    parsing = mock.patch("ninfer_cli.artifact.gguf.files.parse_header", return_value=header)
    with parsing, suppress(NinferError), Artifact.open(folder / "sound.gguf") as artifact:
        assert Tokenizer(artifact.resource).tokenizer_size <= read_config(artifact).vocab_size


def put(data, place, code, value):
    return data[:place] + struct.pack(code, value) + data[place + struct.calcsize(code) :]


def after(data, text):
    return data.index(text) + len(text)


def of_norm(data, field, code, value):
    """Change the entry of a vector, whose fields follow its name."""
    skip = {"dimensions": 0, "size": 4, "type": 12, "offset": 16}[field]
    return put(data, after(data, b"blk.1.attn_norm.weight") + skip, code, value)


DAMAGE = {
    "cut short within its header": lambda data: data[:3000],
    "cut short: it has": lambda data: data[:-1],
    "does not start with 'GGUF'": lambda data: b"<html>" + data,
    "Git LFS pointer": lambda data: b"version https://git-lfs",
    "is GGUF version 4": lambda data: put(data, 4, "<I", 4),
    "is GGUF version 1": lambda data: put(data, 4, "<I", 1),
    "big-endian": lambda data: put(data, 4, ">I", 3),
    "is corrupt: it claims 9,223,372,036,854,775,808 tensors": lambda data: put(data, 8, "<Q", 2**63),
    "is corrupt: it claims 1,099,511,627,776 keys": lambda data: put(data, 16, "<Q", 2**40),
    "array items, more than the file": lambda data: put(data, after(data, b"ggml.tokens") + 8, "<Q", 2**64 - 1),
    "is cut short within": lambda data: put(data, 24, "<Q", 2**64 - 1) + bytes(MAX_HEADER_BYTES),
    "arrays within an array": lambda data: put(data, after(data, b"ggml.tokens") + 4, "<I", 9),
    "the unknown type 13": lambda data: put(data, after(data, b"ggml.tokens"), "<I", 13),
    "is not UTF-8": lambda data: data.replace(b"<think>", b"<thin\xff>"),
    "'general.architecture' appears twice": lambda data: data.replace(b"llama.context_length", b"general.architecture"),
    "is listed twice": lambda data: data.replace(b"blk.1.attn_q.", b"blk.0.attn_q."),
    "dimensions for": lambda data: of_norm(data, "dimensions", "<I", 2**31),
    "is empty": lambda data: of_norm(data, "size", "<Q", 0),
    "overlaps": lambda data: of_norm(data, "offset", "<Q", 64),
    "a multiple of 32": lambda data: of_norm(data, "offset", "<Q", 4),
    "and needs 9,223,": lambda data: of_norm(data, "offset", "<Q", 2**63),
    "the block type TQ1_0": lambda data: of_norm(data, "type", "<I", Type.TQ1_0),
    "the block type 999": lambda data: of_norm(data, "type", "<I", 999),
    "not whole gguf_q4_k blocks": lambda data: of_norm(data, "type", "<I", Type.Q4_K),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage(refusal, tmp_path, sound, words):
    (tmp_path / "bad.gguf").write_bytes(DAMAGE[words](sound["llama"]))
    assert words in refusal(tmp_path / "bad.gguf")


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.architecture": "gemma3"}, "the architecture 'gemma3'"),
        ({"general.alignment": 48}, "power of two"),
        ({"tokenizer.ggml.pre": "falcon"}, "the pre-tokenizer 'falcon'"),
        ({"tokenizer.ggml.model": "bert"}, "the tokenizer 'bert'"),
        ({"tokenizer.ggml.tokens": ["a", *TOKENS[1:]]}, "the token 'a' appears twice"),
        ({"tokenizer.ggml.token_type": [1]}, "not one for each token"),
        ({"llama.rope.scaling.type": "yarn"}, "RoPE scaling of the type 'yarn'"),
        ({"llama.rope.scale_linear": 4.0}, "RoPE scaling of the type 'linear'"),
        ({"llama.rope.dimension_count": 16}, "partial rotation"),
        ({"llama.expert_count": 8}, "a mixture of experts in a llama model"),
        ({"llama.attention.scale": 0.5}, "attention.scale = 0.5"),
        ({"prism.hadamard.version": 1}, "rotated weights"),
        ({"llama.block_count": 2**30}, "block_count must be an integer"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, "layer_norm_rms_epsilon"),
        ({"llama.feed_forward_length": 64}, "ffn_gate.weight has the shape [160, 128], but the metadata asks for"),
    ],
)
def test_metadata_that_cannot_run(refusal, tmp_path, metadata, words):
    assert words in refusal(write_gguf(tmp_path / "bad.gguf", "llama", metadata))


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("blk.1.attn_k.weight", None, "lacks the tensor blk.1.attn_k.weight"),
        ("blk.0.attn_q.bias", np.ones(128, np.float32), "uses the tensor 'blk.0.attn_q.bias'"),
    ],
)
def test_tensors_that_cannot_run(refusal, tmp_path, name, values, words):
    assert words in refusal(write_gguf(tmp_path / "bad.gguf", "llama", tensors={name: values}))


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"general.type": "adapter"}, {}, "is a LoRA adapter"),
        ({"general.type": "imatrix"}, {}, "is an importance matrix"),
        ({"general.architecture": "dflash"}, {}, "is a drafter (dflash)"),
        ({}, dict.fromkeys(gguf_tensors("llama")), "is a header without weights"),
        ({}, {"blk.1.ffn_norm.weight": None}, "has an unknown layout: it lacks"),
        ({"llama.attention.head_count": [4, 4]}, {}, "has an unknown layout: attention.head_count"),
    ],
)
def test_a_sound_file_is_not_called_corrupt(refusal, tmp_path, metadata, tensors, words):
    message = refusal(write_gguf(tmp_path / "odd.gguf", "llama", metadata, tensors))
    assert words in message
    assert "again" not in message


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("header.MAX_HEADER_BYTES", 4096, "a header of more than 4,096 bytes"),
        ("header.MAX_ENTRIES", 19, "more than 19 tensors"),
        ("header.MAX_ITEMS", 500, "more than 500 array items"),
        ("files.MAX_ENTRIES", 19, "more than 19 tensors"),
        ("files.MAX_PARTS", 2, "more than 2 parts"),
    ],
)
def test_a_sound_file_past_a_limit_is_not_called_corrupt(refusal, tmp_path, monkeypatch, limit, value, words):
    path = write_gguf(tmp_path / "large.gguf", "llama", split_max_tensors=8 if "files" in limit else 0)
    monkeypatch.setattr(f"ninfer_cli.artifact.gguf.{limit}", value)
    monkeypatch.setattr("ninfer_cli.artifact.gguf.files.FIRST_PIECE", 1024)
    assert f"uses {words}, which is not supported" in refusal(path)


def test_a_tensor_without_dimensions_has_one_value():
    start = b"GGUF" + struct.pack("<IQQ", 3, 1, 0)
    [entry] = parse_header(start + struct.pack("<Q1sIIQ", 1, b"x", 0, Type.F32, 0)).entries
    assert entry.shape == (1,)


def test_arrays_within_an_array_are_sound(refusal, tmp_path):
    path = write_gguf(tmp_path / "nested.gguf", "llama", {"general.nested": [[1], [2]]})
    assert "uses arrays within an array ('general.nested'), which is not supported" in refusal(path)


@pytest.mark.parametrize(("block_bytes", "bits"), [(34, "2.125"), (40, "2.5"), (36, None)])
def test_a_forks_blocks_under_a_known_number(refusal, tmp_path, block_bytes, bits):
    """Blocks of 128 values. Only the offsets show their size."""
    shapes = {name: values.shape for name, values in gguf_tensors("llama").items() if values.shape[1:] == (128,)}
    blocks = {name: (np.zeros((rows, block_bytes), np.int8), Q2_0) for name, (rows, _) in shapes.items()}
    data = (path := write_gguf(tmp_path / "fork.gguf", "llama", tensors=blocks)).read_bytes()
    for name in shapes:
        data = put(data, after(data, name.encode()) + 4, "<Q", 128)
    path.write_bytes(data)
    if bits:
        assert f"uses a fork's block type 42, with {bits} bits a weight where Q2_0 has 2.25" in refusal(path)
    else:
        path.write_bytes(put(data, after(data, b"blk.1.attn_q.weight") + 12, "<Q", 256))
        assert "is corrupt: the tensor" in refusal(path)


def test_a_decay_that_has_no_logarithm(tmp_path):
    path = write_gguf(tmp_path / "bad.gguf", "qwen35", tensors={"blk.0.ssm_a": np.ones(6, np.float32)})
    with Artifact.open(path) as artifact, pytest.raises(NinferError, match="ssm_a is not negative"):
        artifact.parameter("text/layers/0/gdn/a_log", [6]).decode()
