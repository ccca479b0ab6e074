"""One attention layer with a chosen KV format, on a device and on the reference."""

from dataclasses import replace

import numpy as np

from ninfer_cli.engine.pools import pages_for
from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.reference.attention import AttentionLayer
from tests.kernels.probe import Probe
from tests.kernels.sequences import totals

SPARE_PAGES = 3


def widths(heads):
    """Those of the query, key, value and any gate."""
    counts = (heads.heads, heads.kv_heads, heads.kv_heads, heads.heads)
    return [heads.size * count for count in (counts if heads.gated else counts[:3])]


def probe_for(device, kv_dtype, pass_tokens=1, slots=1):
    probe = Probe(device, pass_tokens, slots)
    probe.ops = CudaBackend(device, replace(probe.ops.workspace.limits, kv_dtype=kv_dtype), graphs=False)
    return probe


def start_int8(device, heads, attention, passes):
    """(probe, layer, pages), with room for the passes."""
    lengths = totals(passes)
    probe = probe_for(device, "int8", max(map(sum, passes)), len(lengths))
    layer = probe.ops.attention_layer(attention)

    def mix(batch, query, key, value, gate=None):
        return probe.ops.attend(batch, layer, query, key, value, gate)

    pages = sum(map(pages_for, lengths)) + SPARE_PAGES
    probe.start_mixer(widths(heads), mix, pages)
    return probe, layer, pages


def whole_span(tokens, positions=None):
    """A sequence from its start, in the first pages."""
    return Span([0] * tokens, 0, 0, np.arange(pages_for(tokens), dtype=np.int32), positions=positions)


def on_reference(attention, query, key, value, positions=None, kv_dtype="int8"):
    """The output before any gate, and the keys and values that the cache then holds, as [tokens, kv_heads, size]."""
    layer, tokens = AttentionLayer(attention, kv_dtype), len(query)
    layer.allocate(pages_for(tokens))
    output = layer.attend(whole_span(tokens, positions), query, key, value)
    return output, *(stored.reshape(-1, *stored.shape[2:])[:tokens] for stored in (layer.keys, layer.values))
