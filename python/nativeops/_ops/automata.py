"""The automaton operations on NumPy arrays.

Their parameters have C's names, so each function hands over its `locals()`.
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core import convert
from nativeops._core.calls import REQUESTS, Prepared, call
from nativeops._core.descriptions import ENTRIES
from nativeops._core.library import lib
from nativeops._core.memory import Array
from nativeops._core.place import HOST
from nativeops._ops.builders import ctc_arguments, staircase_fsa
from nativeops._ops.fsa import Fsa, checked_fsa, prepare_scaled


class Status(enum.IntEnum):
    """The values in a result's `status`: for each sequence, the highest that applies."""

    OK = lib.NOPS_SEQUENCE_OK
    NO_PATH = lib.NOPS_SEQUENCE_NO_PATH
    NOT_FINITE = lib.NOPS_SEQUENCE_NOT_FINITE
    BAD_INDEX = lib.NOPS_SEQUENCE_BAD_INDEX


@dataclass(eq=False, slots=True)
class FullSumResult:
    """The result of `full_sum` and `ctc_loss`. What was not asked for is None.

    Attributes:
        loss: (B), +inf for a sequence without a path.
        status: (B) values of `Status`.
        d_scores: (T, B, D), the derivative of the sum over b of d_loss[b] loss[b].
        d_weights: (E), the expected edge counts, weighted alike.
        posteriors: (T, B, D), the soft alignment as probabilities.
    """

    loss: Array
    status: Array
    d_scores: Array | None = None
    d_weights: Array | None = None
    posteriors: Array | None = None


@dataclass(eq=False, slots=True)
class ViterbiResult:
    """The cheapest paths.

    Attributes:
        labels: (T, B), -1 in padding and without a path.
        edges: (T, B) indices into the edge list, likewise.
        cost: (B), +inf without a path.
        status: (B) values of `Status`.
    """

    labels: Array
    edges: Array
    cost: Array
    status: Array


class BaumWelchResult(NamedTuple):
    """The result of `fast_baum_welch`.

    Attributes:
        fwdbwd: (T, B, D), the cost of each label's posterior; +inf in padding.
        obs_scores: (T, B), the loss on real frames; 0 in padding and without a path.
    """

    fwdbwd: Array
    obs_scores: Array


def _sum(name: str, values: dict[str, Any], fsa: Prepared | None = None) -> FullSumResult:
    wanted = [output for output, key in REQUESTS.items() if convert.flag(key, values.get(key))]
    return FullSumResult(**call(ENTRIES[name], HOST, values, dict.fromkeys(wanted), fsa))


def _all_outputs(name: str, values: dict[str, Any], fsa: Prepared) -> dict[str, Array]:
    return call(ENTRIES[name], HOST, values, dict.fromkeys(ENTRIES[name].outputs), fsa)


def full_sum(
    scores: ArrayLike,
    fsa: Fsa,
    lengths: ArrayLike | None = None,
    *,
    kind: str,
    gradient: bool = True,
    d_loss: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    weight_gradient: bool = False,
    posteriors: bool = False,
    max_scratch_bytes: int | None = None,
) -> FullSumResult:
    """loss[b] = -log(sum over the paths of lengths[b] edges of exp(-cost)), with its gradients.

    Args:
        scores: (T, B, D).
        fsa: B automata, or one that all sequences share.
        lengths: (B) in 0..T; T when absent.
        kind: what `scores` holds: "cost", "log_prob", or "logits" (the log-softmax is fused in).
        gradient: whether to give `d_scores`.
        d_loss: (B), each sequence's factor in the gradients; ones when absent.
        weights: (E) costs that replace `fsa.weights` for this call.
        weight_gradient: whether to give `d_weights`.
        posteriors: whether to give `posteriors`.
        max_scratch_bytes: a memory budget; a smaller one recomputes more. By default 1 GiB, or
            the least that the call needs if that is more.
    """
    return _sum("full_sum", locals(), checked_fsa(fsa)._prepared_for(HOST))


def ctc_loss(
    scores: ArrayLike,
    targets: ArrayLike,
    lengths: ArrayLike | None,
    target_lens: ArrayLike | None,
    *,
    kind: str,
    blank: int = 0,
    label_loop: bool = True,
    gradient: bool = True,
    d_loss: ArrayLike | None = None,
    posteriors: bool = False,
    max_scratch_bytes: int | None = None,
) -> FullSumResult:
    """`full_sum` on the automata of `ctc_fsa(targets, target_lens, blank, label_loop)`.

    They are never built. `d_scores` is the true derivative for any scores; PyTorch's gradient on
    log-probabilities differs from it, and agrees after a log-softmax.
    """
    tensors, options = ctc_arguments(targets, target_lens, blank, label_loop)
    return _sum("ctc_loss", locals() | tensors | options)


def viterbi(
    scores: ArrayLike,
    fsa: Fsa,
    lengths: ArrayLike | None = None,
    *,
    kind: str,
    weights: ArrayLike | None = None,
    max_scratch_bytes: int | None = None,
) -> ViterbiResult:
    """The cheapest path of each sequence, for `full_sum`'s arguments.

    Ties go to the lowest edge index into each state, then to the lowest final state.
    """
    return ViterbiResult(**_all_outputs("viterbi", locals(), checked_fsa(fsa)._prepared_for(HOST)))


def _baum_welch(values: dict[str, Any], fsa: Prepared) -> BaumWelchResult:
    outputs = _all_outputs("fast_baum_welch", values | {"weights": None}, fsa)
    return BaumWelchResult(outputs["fwdbwd"], outputs["obs_scores"])


def fast_baum_welch(
    am_scores: ArrayLike,
    edges: ArrayLike,
    weights: ArrayLike,
    start_end_states: ArrayLike,
    float_idx: ArrayLike | None,
    *,
    tdp_scale: float = 1.0,
    max_scratch_bytes: int | None = None,
) -> BaumWelchResult:
    """The soft alignment as costs, with the layout of RETURNN's FastBaumWelchOp.

    Args:
        am_scores: (T, B, D) costs.
        edges: (4, E), as in `Fsa`.
        weights: (E), as in `Fsa`.
        start_end_states: (2, B), as in `Fsa`.
        float_idx: (T, B), ones on the real frames and then zeros; None for no padding.
        tdp_scale: a factor for the finite weights. It may be 0.
        max_scratch_bytes: as in `full_sum`.
    """
    return _baum_welch(locals(), prepare_scaled(HOST, edges, weights, start_end_states, tdp_scale))


def fast_baum_welch_staircase(
    am_scores: ArrayLike,
    seq_lens: ArrayLike,
    *,
    frame_lens: ArrayLike | None = None,
    max_scratch_bytes: int | None = None,
    **staircase_options: Any,
) -> BaumWelchResult:
    """`fast_baum_welch` on `staircase_fsa(seq_lens, **staircase_options)`.

    `frame_lens` (B) counts each sequence's real frames. As in RETURNN it defaults to `seq_lens`.
    """
    am_scores = HOST.convert(ENTRIES["fast_baum_welch"].inputs["am_scores"], am_scores)
    frames, batch, _ = am_scores.shape
    name, given = ("seq_lens", seq_lens) if frame_lens is None else ("frame_lens", frame_lens)
    counts = convert.integers(name, given, 1)
    if len(counts) != batch:
        raise ValueError(f"{name} has shape {counts.shape}, expected (B) = ({batch},)")
    outside = np.flatnonzero((counts < 0) | (counts > frames))
    if outside.size:
        b = outside[0]
        raise ValueError(f"{name}[{b}] = {counts[b]} is outside 0..T = 0..{frames}")
    fsa = staircase_fsa(seq_lens, **staircase_options)._prepared_for(HOST)
    return _baum_welch(locals() | {"float_idx": np.arange(frames)[:, None] < counts}, fsa)
