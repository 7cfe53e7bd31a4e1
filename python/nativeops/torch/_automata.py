"""The full-sum loss, Viterbi alignment and Baum-Welch on any automata."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nativeops._core.convert import flag
from nativeops._core.memory import Array
from nativeops._ops.fsa import Fsa
from nativeops.torch._fsa_operators import BAUM_WELCH, FULL_SUM, VITERBI, fsa_arguments
from nativeops.torch._loss import zeroed_infinity
from nativeops.torch._operator import Values
from nativeops.torch._tensors import Integers, admit, as_tensor, budget, floats, real


class FullSumResult(NamedTuple):
    """What `full_sum` returns. Only the loss has a gradient."""

    loss: Tensor
    """(B)."""
    status: Tensor
    """(B) int32: 0 ok, 1 no path, 2 not finite, 3 a bad index in GPU memory."""
    posteriors: Tensor | None
    """(T, B, D), the soft alignment as probabilities, if it was asked for."""


class ViterbiResult(NamedTuple):
    """What `viterbi` returns. Labels and edges are -1 in padding and without a path."""

    labels: Tensor
    """(T, B) int32."""
    edges: Tensor
    """(T, B) int32: indices into the edge list."""
    cost: Tensor
    """(B)."""
    status: Tensor
    """(B) int32, as in FullSumResult."""


def _edge_weights(weights: Tensor | Array | Sequence[float]) -> Tensor:
    if isinstance(weights, Tensor):
        return floats("weights", weights, 1)
    if isinstance(weights, (list, tuple)) and any(
        isinstance(w, Tensor) for w in weights
    ):  # whose gradients a copy would drop
        return floats("weights", torch.stack([torch.as_tensor(each) for each in weights]), 1)
    return floats("weights", torch.tensor(weights, dtype=torch.float32, device="cpu"), 1)


def _detached(given: Values) -> Values:
    return {name: v.detach() if isinstance(v, Tensor) else v for name, v in given.items()}


def _operands(
    scores: Tensor, fsa: Fsa, lengths: Integers | None, kind: str, weights: Tensor | None
) -> Values:
    given = admit(FULL_SUM.entry, scores=scores, lengths=lengths, kind=kind)
    given |= fsa_arguments(fsa)
    given["weights"] = None if weights is None else _edge_weights(weights).to(scores.device)
    return given


def full_sum(
    scores: Tensor,
    fsa: Fsa,
    lengths: Integers | None = None,
    *,
    kind: str,
    weights: Tensor | None = None,
    zero_infinity: bool = False,
    posteriors: bool = False,
    max_scratch_bytes: int | None = None,
) -> FullSumResult:
    """Minus the logarithm of the sum over each sequence's paths, in float32.

    The loss is differentiable in `scores` and `weights`. A sequence without a path has loss +inf
    and gradient 0.

    Args:
        scores: (T, B, D).
        fsa: B automata, or one that all sequences share.
        lengths: (B); T by default.
        kind: What `scores` holds: "cost", "log_prob", or "logits" to fuse the log-softmax in.
        weights: (E) costs that replace the automata's own for this call.
        zero_infinity: Gives a loss of 0 to a sequence without a path. Its status still tells.
        posteriors: Asks for the soft alignment.
        max_scratch_bytes: A memory budget, which is met by recomputing.
    """
    given = _operands(scores, fsa, lengths, kind, weights)
    zero_infinity, posteriors = flag("zero_infinity", zero_infinity), flag("posteriors", posteriors)
    out = FULL_SUM(**given, max_scratch_bytes=budget(max_scratch_bytes), posteriors=posteriors)
    loss = zeroed_infinity(out["loss"]) if zero_infinity else out["loss"]
    return FullSumResult(loss, out["status"], out["posteriors"] if posteriors else None)


def full_sum_loss(
    scores: Tensor,
    fsa: Fsa,
    lengths: Integers | None = None,
    *,
    kind: str,
    weights: Tensor | None = None,
    zero_infinity: bool = False,
    max_scratch_bytes: int | None = None,
) -> Tensor:
    """The loss of `full_sum`, of shape (B)."""
    return full_sum(
        scores,
        fsa,
        lengths,
        kind=kind,
        weights=weights,
        zero_infinity=zero_infinity,
        max_scratch_bytes=max_scratch_bytes,
    ).loss


def viterbi(
    scores: Tensor,
    fsa: Fsa,
    lengths: Integers | None = None,
    *,
    kind: str,
    weights: Tensor | None = None,
    max_scratch_bytes: int | None = None,
) -> ViterbiResult:
    """The cheapest path of each sequence, without a gradient. The arguments are `full_sum`'s.

    Ties go to the lowest edge index into each state, then to the lowest final state.
    """
    given = _detached(_operands(scores, fsa, lengths, kind, weights))
    return ViterbiResult(**VITERBI(**given, max_scratch_bytes=budget(max_scratch_bytes)))


def fast_baum_welch(
    am_scores: Tensor,
    edges: Integers,
    weights: Tensor | Array | Sequence[float],
    start_end_states: Integers,
    float_idx: Integers | None,
    *,
    tdp_scale: float = 1.0,
    max_scratch_bytes: int | None = None,
) -> tuple[Tensor, Tensor]:
    """RETURNN's FastBaumWelchOp, without a gradient. To train, use `full_sum_loss`.

    The edge arrays may be on any device. Each call prepares them on the host.

    Args:
        am_scores: (T, B, D) costs.
        edges: (4, E), with the rows from, to, label and sequence.
        weights: (E) costs.
        start_end_states: (2, B).
        float_idx: (T, B): for each sequence ones, then zeros.
        tdp_scale: Multiplies the finite weights.
        max_scratch_bytes: As in `full_sum`.

    Returns:
        fwdbwd (T, B, D), the cost of each label's posterior, and obs_scores (T, B), the loss on
        each real frame.
    """
    out = BAUM_WELCH(
        **_detached(admit(BAUM_WELCH.entry, am_scores=am_scores, float_idx=float_idx)),
        edges=as_tensor("edges", edges),
        weights=_edge_weights(weights).detach(),
        start_end_states=as_tensor("start_end_states", start_end_states),
        tdp_scale=real("tdp_scale", tdp_scale),
        max_scratch_bytes=budget(max_scratch_bytes),
    )
    return out["fwdbwd"], out["obs_scores"]
