"""The automaton operations on NumPy arrays."""

import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nativeops import _convert
from nativeops._builders import ctc_arguments, staircase_fsa
from nativeops._call import KINDS, Prepared, choice, run
from nativeops._fsa import Fsa, convert_arrays, prepare
from nativeops._library import lib
from nativeops._memory import Array, empty
from nativeops._place import HOST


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


def _prepared(fsa: Fsa) -> Prepared:
    if not isinstance(fsa, Fsa):
        raise TypeError(f"fsa must be a nativeops.Fsa, got {type(fsa).__name__}")
    return fsa._prepared_for(HOST)


def _budget(max_scratch_bytes: int | None) -> int | None:
    if max_scratch_bytes is None:
        return None
    return _convert.byte_count("max_scratch_bytes", max_scratch_bytes)


def _scores(scores: ArrayLike, lengths: ArrayLike | None) -> dict[str, Any]:
    return {
        "scores": _convert.floats("scores", scores, 3),
        "lengths": _convert.optional_integers("lengths", lengths, 1),
    }


def _sum(
    name: str,
    tensors: dict[str, Any],
    options: dict[str, int],
    fsa: Prepared | None,
    d_loss: ArrayLike | None,
    wanted: dict[str, bool],
    max_scratch_bytes: int | None,
) -> FullSumResult:
    shape = tensors["scores"].shape
    out = {"loss": empty(shape[1:2]), "status": empty(shape[1:2], np.int32)}
    for key in filter(wanted.get, wanted):
        out[key] = empty((fsa.bounds[1],) if fsa and key == "d_weights" else shape)
    if any(wanted.values()):
        name += "_gradient"
        tensors["d_loss"] = _convert.optional_floats("d_loss", d_loss, 1)
    run(name, HOST, tensors | out, options, fsa, _budget(max_scratch_bytes))
    return FullSumResult(**out)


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
    tensors = _scores(scores, lengths)
    tensors["weights"] = _convert.optional_floats("weights", weights, 1)
    options = {"kind": choice("kind", kind, KINDS)}
    wanted = {
        "d_scores": _convert.flag("gradient", gradient),
        "d_weights": _convert.flag("weight_gradient", weight_gradient),
        "posteriors": _convert.flag("posteriors", posteriors),
    }
    return _sum("full_sum", tensors, options, _prepared(fsa), d_loss, wanted, max_scratch_bytes)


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
    tensors |= _scores(scores, lengths)
    options["kind"] = choice("kind", kind, KINDS)
    wanted = {
        "d_scores": _convert.flag("gradient", gradient),
        "posteriors": _convert.flag("posteriors", posteriors),
    }
    return _sum("ctc_loss", tensors, options, None, d_loss, wanted, max_scratch_bytes)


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
    tensors = _scores(scores, lengths)
    tensors["weights"] = _convert.optional_floats("weights", weights, 1)
    frames, batch, _ = tensors["scores"].shape
    out = {
        "labels": empty((frames, batch), np.int32),
        "edges": empty((frames, batch), np.int32),
        "cost": empty((batch,)),
        "status": empty((batch,), np.int32),
    }
    options = {"kind": choice("kind", kind, KINDS)}
    run("viterbi", HOST, tensors | out, options, _prepared(fsa), _budget(max_scratch_bytes))
    return ViterbiResult(**out)


def _baum_welch(
    scores: Array, fsa: Prepared, mask: Array | None, max_scratch_bytes: int | None
) -> BaumWelchResult:
    result = BaumWelchResult(empty(scores.shape), empty(scores.shape[:2]))
    status = empty(scores.shape[1:2], np.int32)  # tells a recording whether the call failed
    tensors = {"am_scores": scores, "float_idx": mask, "status": status, **result._asdict()}
    run("fast_baum_welch", HOST, tensors, {}, fsa, _budget(max_scratch_bytes))
    return result


def scale_weights(weights: Array, tdp_scale: float) -> Array:
    """Multiplies the finite weights, so that a scale of 0 leaves dead edges dead."""
    scale = _convert.real("tdp_scale", tdp_scale)
    if not math.isfinite(scale):
        raise ValueError(f"tdp_scale must be finite, got {scale}")
    if scale == 1:
        return weights
    scaled = weights.copy()
    with np.errstate(over="ignore"):
        np.multiply(weights, scale, out=scaled, where=np.isfinite(weights))
    return scaled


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
    scores = _convert.floats("am_scores", am_scores, 3)
    mask = _convert.mask_of("float_idx", float_idx)
    scaled = scale_weights(_convert.floats("weights", weights, 1), tdp_scale)
    fsa = prepare(HOST, convert_arrays(edges, scaled, start_end_states))
    return _baum_welch(scores, fsa, mask, max_scratch_bytes)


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
    scores = _convert.floats("am_scores", am_scores, 3)
    frames, batch, _ = scores.shape
    name, given = ("seq_lens", seq_lens) if frame_lens is None else ("frame_lens", frame_lens)
    counts = _convert.integers(name, given, 1)
    if len(counts) != batch:
        raise ValueError(f"{name} has shape {counts.shape}, expected (B) = ({batch},)")
    outside = np.flatnonzero((counts < 0) | (counts > frames))
    if outside.size:
        b = outside[0]
        raise ValueError(f"{name}[{b}] = {counts[b]} is outside 0..T = 0..{frames}")
    mask = (np.arange(frames)[:, None] < counts).view(np.uint8)
    fsa = staircase_fsa(seq_lens, **staircase_options)
    return _baum_welch(scores, _prepared(fsa), mask, max_scratch_bytes)
