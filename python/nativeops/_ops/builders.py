"""Functions that make an Fsa."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core import convert
from nativeops._core.library import check, ffi, lib
from nativeops._core.memory import Array
from nativeops._core.place import HOST
from nativeops._core.structs import StructType
from nativeops._ops.fsa import Fsa

_STRUCTS = {
    name: StructType(f"nops_{name}_args")
    for name in ("staircase_fsa", "ctc_fsa", "hmm_fsa", "join_fsas", "read_fsa")
}
_ARRAYS = StructType("nops_fsa_arrays")


def _build(name: str, tensors: dict[str, Any], options: dict[str, Any]) -> Fsa:
    """Counts, allocates and fills."""
    struct = _STRUCTS[name]
    args, raw = struct.fill(HOST, tensors, options)
    counts = ffi.new("nops_fsa_counts*")
    check(getattr(lib, f"nops_{name}_count")(args, counts))
    arrays: dict[str, Array | None] = {
        "edges": np.empty((4, counts.edges), np.int32),
        "weights": np.empty(counts.edges, np.float32),
        "start_end_states": np.empty((2, counts.sequences), np.int32),
        "final_states": np.empty(counts.finals, np.int32) if counts.has_finals else None,
        "final_weights": np.empty(counts.finals, np.float32) if counts.has_finals else None,
    }
    struct.put(raw, HOST, {f"out.{key}": array for key, array in arrays.items()})
    check(getattr(lib, f"nops_{name}")(args))
    return Fsa._from_builder(arrays)


def staircase_fsa(
    seq_lens: ArrayLike,
    with_loop: bool = False,
    max_skip: ArrayLike | None = None,
    start_max_skip: ArrayLike | None = None,
    end_max_skip: ArrayLike | None = None,
) -> Fsa:
    """RETURNN's staircase automata: for length L, states 0..L with edges that skip ahead.

    State i reaches r states ahead, where r is the first that applies of `start_max_skip` if
    i = 0, `end_max_skip` if L - i <= `end_max_skip`, `max_skip`, and L. Each skip is one number
    or one per sequence; 0 or None is unset.
    """
    tensors = {"seq_lens": convert.integers("seq_lens", seq_lens, 1)}
    skips = {"max_skip": max_skip, "start_max_skip": start_max_skip, "end_max_skip": end_max_skip}
    for name, skip in skips.items():
        if isinstance(skip, list | tuple):
            skip = [0 if each is None else each for each in skip]
        if skip is not None:
            tensors[name] = np.atleast_1d(convert.integers(name, skip, None))
    return _build("staircase_fsa", tensors, {"with_loop": convert.flag("with_loop", with_loop)})


def ctc_arguments(
    targets: ArrayLike, target_lens: ArrayLike | None, blank: int, label_loop: bool
) -> tuple[dict[str, Any], dict[str, int]]:
    """The tensors and options that describe CTC targets to C."""
    rows, counts = convert.label_rows("targets", targets, "target_lens", target_lens)
    options = {
        "blank": convert.integer("blank", blank),
        "no_label_loop": not convert.flag("label_loop", label_loop),
    }
    return {"targets": rows, "target_lens": counts}, options


def ctc_fsa(
    targets: ArrayLike, target_lens: ArrayLike | None, blank: int = 0, label_loop: bool = True
) -> Fsa:
    """CTC automata: one path of weight 0 for each frame labelling that collapses to the target.

    `targets` is (B, L), or a list of rows of any lengths; `target_lens` (B) may be None for whole
    rows. Without `label_loop`, repeated labels are not merged.
    """
    return _build("ctc_fsa", *ctc_arguments(targets, target_lens, blank, label_loop))


def hmm_fsa(
    labels: ArrayLike,
    label_lens: ArrayLike | None,
    loop: float = 0.0,
    forward: float = 0.0,
    skip: float = math.inf,
) -> Fsa:
    """Left-to-right HMMs with states 0..L, where each edge into state k has label k-1 of its row.

    `loop`, `forward` and `skip` are the costs of moving 0, 1 and 2 states. An infinite `skip`
    leaves those edges out. `labels` and `label_lens` are like `ctc_fsa`'s targets.
    """
    rows, counts = convert.label_rows("labels", labels, "label_lens", label_lens)
    costs = {"loop": loop, "forward": forward, "skip": skip}
    options = {name: convert.real(name, cost) for name, cost in costs.items()}
    return _build("hmm_fsa", {"labels": rows, "label_lens": counts}, options | {"has_skip": 1})


def read_fsa(path: str | os.PathLike[str], acceptor: bool = False, label_offset: int = 1) -> Fsa:
    """Reads one automaton from OpenFst text, as `fstprint` writes it without symbol tables.

    An edge's label is its input label minus `label_offset`: OpenFst's 0 is epsilon. With
    `acceptor`, edge lines have one label, not two.
    """
    options = {
        "acceptor": convert.flag("acceptor", acceptor),
        "has_label_offset": 1,
        "label_offset": convert.integer("label_offset", label_offset),
    }
    text = np.frombuffer(Path(path).read_bytes(), np.uint8)
    try:
        return _build("read_fsa", {"text": text}, options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def batch_fsas(fsas: Iterable[Fsa]) -> Fsa:
    """Joins batches into one. Edges keep their order, and states are renumbered apart."""
    if not isinstance(fsas, Iterable):
        raise TypeError(f"fsas must be a list of Fsa, got {type(fsas).__name__}")
    held = list(fsas)
    parts = ffi.new("nops_fsa_arrays[]", len(held))
    for index, fsa in enumerate(held):
        if not isinstance(fsa, Fsa):
            raise TypeError(f"fsas[{index}] must be an Fsa, got {type(fsa).__name__}")
        _ARRAYS.put(ffi.buffer(parts + index), HOST, fsa._arrays())
    return _build("join_fsas", {}, {"parts": parts, "part_count": len(held)})
