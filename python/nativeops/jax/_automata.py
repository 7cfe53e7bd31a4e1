"""Automata as arguments of a compiled function."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nativeops._core import convert
from nativeops._core.calls import Values
from nativeops._core.memory import Array
from nativeops._core.place import HOST
from nativeops._graphs import prepare as on_host
from nativeops._graphs.fsa import Fsa, checked_fsa


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PreparedFsa:
    """What `prepare` returns: a pytree. Only the bounds and the buffer's size are compiled in."""

    buffer: jax.Array
    bounds: tuple[int, ...] = field(metadata={"static": True})
    size: int | None = field(default=None, metadata={"static": True})


def _bounds(prepared: Values) -> tuple[int, ...]:
    return tuple(prepared[name] for name in on_host.BOUNDS)


def _as_pytree(prepared: Values, buffer: Any) -> PreparedFsa:
    return PreparedFsa(jnp.asarray(buffer), _bounds(prepared), prepared["fsa.buffer"].size)


def prepare(
    fsa: Fsa, *, edges: int = 0, labels: int = 0, states_each: int = 0, edges_each: int = 0
) -> PreparedFsa:
    """Prepares automata on the host, for a function under jit to take as an argument.

    Batches of equally many automata that stay within the same four bounds share one compilation.
    `weights=` and its gradient then have the padded number of edges; the surplus has no effect.

    Args:
        fsa: The automata.
        edges: In the whole batch.
        labels: Above every label, and at most the D of the scores.
        states_each: In any one automaton.
        edges_each: In any one automaton.
    """
    given = {"edges": edges, "labels": labels, "states_each": states_each, "edges_each": edges_each}
    pad_to = {name: convert.integer(name, bound) for name, bound in given.items()}
    if any(pad_to.values()):
        prepared = on_host.prepare(checked_fsa(fsa)._arrays(), **pad_to)
    else:
        prepared = checked_fsa(fsa)._prepared_for(HOST)
    return _as_pytree(prepared, prepared["fsa.buffer"])


def prepare_edges(edges: Any, start_end_states: Any, labels: int) -> PreparedFsa:
    """Automata whose weights come with the call, from arrays that may be traced."""

    def unweighted(edges: Any, states: Any, **pad_to: int) -> Values:
        weights = np.zeros(np.shape(edges)[-1:], np.float32)
        return on_host.prepare(on_host.convert_arrays(edges, weights, states), **pad_to)

    if not any(isinstance(each, jax.core.Tracer) for each in (edges, start_end_states)):
        prepared = unweighted(edges, start_end_states)
        return _as_pytree(prepared, prepared["fsa.buffer"])

    # The shapes alone have to give the bounds. Any edges of these shapes tell the buffer's size.
    blank = [np.zeros(np.shape(each), np.int32) for each in (edges, start_end_states)]
    count = blank[0].size // 4
    pad_to = {"labels": labels, "states_each": 2 * count + 2, "edges_each": count}
    like = unweighted(*blank, **pad_to)

    def buffer_for(edges: Array, states: Array) -> Any:
        prepared = unweighted(edges, states, **pad_to)
        if _bounds(prepared) != _bounds(like):
            raise ValueError(f"edges has a label outside 0..D-1 = 0..{labels - 1}")
        return prepared["fsa.buffer"]

    result = jax.ShapeDtypeStruct(like["fsa.buffer"].shape, np.uint8)
    buffer = jax.pure_callback(
        buffer_for, result, edges, start_end_states, vmap_method="sequential"
    )
    return _as_pytree(like, buffer)
