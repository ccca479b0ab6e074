"""One attention layer with a chosen KV format, on a device and on the reference."""

import numpy as np

from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.cuda.attention import slices
from ninfer_cli.ops.cuda.attention.codecs import OPERANDS
from ninfer_cli.ops.cuda.runtime import inputs
from ninfer_cli.ops.reference.attention import AttentionLayer
from tests.ops.cuda.attention.heads import SPARE_PAGES
from tests.ops.cuda.support.probe import Probe
from tests.ops.cuda.support.sequences import totals


def start_layer(device, heads, attention, passes, kv_dtype="int8", first_page=0):
    """Return (probe, layer, pages), sized for the passes."""
    lengths = totals(passes)
    probe = Probe(device, max(map(sum, passes)), len(lengths), kv_dtype=kv_dtype)
    layer = probe.ops.attention_layer(attention)

    def mix(batch, query, key, value, gate=None):
        return probe.ops.attend(batch, layer, query, key, value, gate)

    pages = first_page + sum(map(pages_for, lengths)) + SPARE_PAGES
    probe.start_mixer(heads.widths, mix, pages)
    return probe, layer, pages


def shrink_slices(monkeypatch, heads, pages):
    """Leave room for so many dequantised pages, which the spans of a pass share."""
    monkeypatch.setattr(slices, "MIN_BYTES", pages * heads.kv_heads * OPERANDS.page_bytes(heads.size))
    monkeypatch.setattr(slices, "BYTES_PER_PASS_TOKEN", 0)
    monkeypatch.setattr(slices, "MIN_PAGES", 1)
    monkeypatch.setattr(inputs, "MIN_CONTEXT", 1)


def whole_span(tokens, positions=None):
    """A sequence from its start, in the first pages."""
    return Span([0] * tokens, 0, 0, np.arange(pages_for(tokens), dtype=np.int32), positions=positions)


def on_reference(attention, query, key, value, positions=None, kv_dtype="int8"):
    """The output before any gate, and the keys and values that the cache then holds, as [tokens, kv_heads, size]."""
    layer, tokens = AttentionLayer(attention, kv_dtype), len(query)
    layer.allocate(pages_for(tokens))
    output = layer.attend(whole_span(tokens, positions), query, key, value)
    return output, *(stored.reshape(-1, *stored.shape[2:])[:tokens] for stored in (layer.keys, layer.values))
