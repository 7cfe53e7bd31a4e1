"""An Fsa's output labels: a (2, O) array of places and labels, sorted by place.

A place is an edge's index, or -1 - s for the final state s. One place may have several labels.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core import convert
from nativeops._core.memory import Array


class Labelled(Protocol):
    """What is read of an Fsa."""

    edges: Array
    start_end_states: Array
    output_labels: Array


def by_place(pairs: Array) -> Array:
    """The pairs as an Fsa keeps them."""
    pairs = pairs[:, pairs[1] != 0]
    pairs = pairs[:, np.argsort(pairs[0], kind="stable")]
    pairs.flags.writeable = False
    return pairs


NONE = by_place(np.empty((2, 0), np.int32))


def from_user(value: ArrayLike, edges: int) -> Array:
    """From one label for each edge, or from pairs."""
    given = convert.integers("output_labels", value, None)
    if given.shape == (edges,):
        return np.stack([np.arange(edges, dtype=np.int32), given])
    if given.ndim != 2 or len(given) != 2:
        raise ValueError(f"output_labels has shape {given.shape}, expected ({edges},) or (2, O)")
    if given[0].max(initial=-1) >= edges:
        raise ValueError(f"output_labels names the edge {given[0].max()}, but there are {edges}")
    return given


def joined(parts: Sequence[Labelled], whole: Labelled) -> Array:
    """Those of a join, which keeps the edges' order and gives each sequence its own states."""
    found = [NONE]
    edge = sequence = 0
    for part in parts:
        pairs = part.output_labels
        edges, sequences = part.edges.shape[1], part.start_end_states.shape[1]
        if pairs.size:
            found.append(pairs[:, pairs[0] >= 0] + np.array([[edge], [0]], np.int32))
        if pairs.size and pairs[0, 0] < 0:  # a path ends at its start, or at the target of an edge
            starts = whole.start_end_states[0, sequence:][:sequences]
            new = np.concatenate([starts, whole.edges[1, edge:][:edges]])
            old = np.concatenate([part.start_end_states[0], part.edges[1]])
            new, first = np.unique(new, return_index=True)
            index, labels = _at(pairs, -1 - old[first])
            found.append(np.stack([-1 - new[index], labels]))
        edge, sequence = edge + edges, sequence + sequences
    return np.concatenate(found, axis=1)


def _at(pairs: Array, places: Array) -> tuple[Array, Array]:
    """The labels at some places, each with the index of its place among them."""
    first, end = np.searchsorted(pairs[0], places), np.searchsorted(pairs[0], places, "right")
    index = np.repeat(np.arange(len(places)), end - first)
    rank = np.arange(len(index)) - np.searchsorted(index, index)
    return index, pairs[1, first[index] + rank]


def along(fsa: Labelled, edges: ArrayLike) -> list[tuple[int, int]]:
    """`Fsa.outputs`."""
    column = convert.integers("edges", edges, 1)
    path = column[: np.count_nonzero(column != -1)]
    count = fsa.edges.shape[1]
    if ((path < 0) | (path >= count)).any():
        raise ValueError(f"edges must be indices of 0..{count - 1}, and then -1 as padding")
    sources, targets = fsa.edges[:2, path]
    if (breaks := np.flatnonzero(sources[1:] != targets[:-1])).size:
        t = breaks[0]
        raise ValueError(f"edges is no path of this Fsa: edges[{t + 1}] does not follow edges[{t}]")
    # With frames, a column without edges may as well be a sequence without a path.
    has_no_frames = len(column) == 0 and fsa.start_end_states.shape[1] == 1
    last = fsa.start_end_states[0] if has_no_frames else targets[-1:]
    frames, labels = _at(fsa.output_labels, np.concatenate([path, -1 - last]))
    return list(zip(frames.tolist(), labels.tolist(), strict=True))
