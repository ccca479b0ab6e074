"""Takes sequences through a mixing layer in ragged passes."""

import numpy as np

from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.ops.batch import Span


def alone(*lengths):
    """Passes of one sequence."""
    return [(length,) for length in lengths]


def totals(passes):
    """The length of each sequence."""
    return np.sum(passes, axis=0).tolist()


def run_passes(probe, passes, inputs, pages, positions=None):
    """Each sequence's outputs.

    A pass lists how many tokens each sequence advances by. `inputs` has the arrays that are fed, for each sequence.
    Sequences take the slots in reverse, and their pages in no order.
    """
    tables = np.random.default_rng(0).permutation(pages).astype(np.int32)
    tables = np.split(tables, np.cumsum([pages_for(total) for total in totals(passes)]))
    done, outputs = [0] * len(inputs), [[] for _ in inputs]
    for lengths in passes:
        batch, fed = [], []
        active = np.flatnonzero(lengths)
        for index in active:
            start, end = done[index], done[index] + lengths[index]
            own = None if positions is None else np.ascontiguousarray(positions[index][:, start:end], np.int32)
            slot = len(inputs) - 1 - int(index)
            batch.append(Span([0] * (end - start), start, slot, tables[index][: pages_for(end)], positions=own))
            fed.append([values[start:end] for values in inputs[index]])
            done[index] = end
        (mixed,) = probe.run(batch, *map(np.concatenate, zip(*fed, strict=True)))
        for index, rows in zip(active, np.split(mixed, np.cumsum(np.take(lengths, active))), strict=False):
            outputs[index].append(rows)
    return [np.concatenate(rows) for rows in outputs]
