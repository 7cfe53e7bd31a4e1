"""The losses and alignments for TensorFlow and JAX, with the arguments of `nativeops.torch`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from nativeops._core import convert
from nativeops._core.descriptions import ENTRIES
from nativeops._traced.framework import Framework, Values


class FullSumResult(NamedTuple):
    """What `full_sum` returns. Only the loss has a gradient. `posteriors` is None unless asked."""

    loss: Any
    status: Any
    posteriors: Any


class ViterbiResult(NamedTuple):
    """What `viterbi` returns: the fields of `nativeops.ViterbiResult`, as tensors."""

    labels: Any
    edges: Any
    cost: Any
    status: Any


class CtcAlignResult(NamedTuple):
    """What `ctc_align` returns: the fields of `nativeops.CtcAlignResult`, as tensors."""

    labels: Any
    positions: Any
    frame_costs: Any
    in_gap: Any
    spans: Any
    cost: Any
    status: Any


@dataclass(frozen=True)
class Losses:
    """An adapter exports these methods as functions."""

    framework: Framework

    def _zeroed(self, loss: Any, zero_infinity: bool) -> Any:
        if not convert.flag("zero_infinity", zero_infinity):
            return loss
        return self.framework.where(self.framework.equal(loss, math.inf), 0.0, loss)

    def ctc(self, values: Values, blank: int, batch_major: bool) -> Any:
        """The (B) CTC losses for C's arguments, from logits."""
        values = values | {"kind": "logits", "blank": blank}
        return self.framework.call("ctc_loss", values, ["loss"], None, batch_major)["loss"]

    def full_sum(
        self,
        scores: Any,
        fsa: Any,
        lengths: Any = None,
        *,
        kind: str,
        weights: Any = None,
        zero_infinity: bool = False,
        posteriors: bool = False,
        max_scratch_bytes: int | None = None,
    ) -> FullSumResult:
        """The loss of `nativeops.full_sum`, differentiable in `scores` and `weights`.

        A sequence without a path has gradient 0 and loss +inf, or 0 with `zero_infinity`.
        """
        values, framework = locals().copy(), self.framework
        outputs = ["loss", "status"] + ["posteriors"] * convert.flag("posteriors", posteriors)
        out = framework.full_sum(values, outputs)
        soft = framework.stop_gradient(out["posteriors"]) if posteriors else None
        return FullSumResult(self._zeroed(out["loss"], zero_infinity), out["status"], soft)

    def full_sum_loss(
        self,
        scores: Any,
        fsa: Any,
        lengths: Any = None,
        *,
        kind: str,
        weights: Any = None,
        zero_infinity: bool = False,
        max_scratch_bytes: int | None = None,
    ) -> Any:
        """The loss of `full_sum`, of shape (B)."""
        return Losses.full_sum(**locals()).loss

    def viterbi(
        self,
        scores: Any,
        fsa: Any,
        lengths: Any = None,
        *,
        kind: str,
        weights: Any = None,
        max_scratch_bytes: int | None = None,
    ) -> ViterbiResult:
        """The cheapest path of each sequence, as `nativeops.viterbi` gives it. No gradient."""
        values, made = locals().copy(), self.framework.automata(fsa)
        return ViterbiResult(**self.framework.call("viterbi", values, ViterbiResult._fields, made))

    def fast_baum_welch(
        self,
        am_scores: Any,
        edges: Any,
        weights: Any,
        start_end_states: Any,
        float_idx: Any,
        *,
        tdp_scale: float = 1.0,
        max_scratch_bytes: int | None = None,
    ) -> tuple[Any, Any]:
        """(fwdbwd, obs_scores) of `nativeops.fast_baum_welch`. No gradient: see `full_sum_loss`.

        The edge arrays may be symbolic. Each call prepares them on the host.
        """
        framework, scale = self.framework, convert.real("tdp_scale", tdp_scale)
        if not math.isfinite(scale):
            raise ValueError(f"tdp_scale must be finite, got {scale}")
        am_scores = framework.convert(ENTRIES["fast_baum_welch"].inputs["am_scores"], am_scores)
        costs = framework.stop_gradient(framework.numbers("weights", weights, "floats"))
        if scale != 1:
            costs = framework.where(abs(costs) < math.inf, costs * scale, costs)
        made = framework.edge_list(edges, costs, start_end_states, am_scores)
        values = {"am_scores": am_scores, "float_idx": float_idx}
        values["max_scratch_bytes"] = max_scratch_bytes
        out = framework.call("fast_baum_welch", values, ("fwdbwd", "obs_scores"), made)
        return out["fwdbwd"], out["obs_scores"]

    def ctc_align(
        self,
        scores: Any,
        targets: Any,
        lengths: Any = None,
        target_lens: Any = None,
        *,
        kind: str,
        blank: int = 0,
        gaps: Any = None,
        gap_penalty: float = 0.5,
        max_scratch_bytes: int | None = None,
    ) -> CtcAlignResult:
        """`nativeops.ctc_align` for tensors, without a gradient. `targets` is padded to (B, L)."""
        return CtcAlignResult(**self.framework.call("ctc_align", locals(), CtcAlignResult._fields))

    def rnnt_loss(
        self,
        logits: Any,
        targets: Any,
        logit_lengths: Any,
        target_lengths: Any,
        blank: int = -1,
        clamp: float = -1,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        zero_infinity: bool = False,
        monotonic: bool = False,
        durations: Any = None,
        sigma: float = 0.0,
        delay_penalty: float = 0.0,
        max_scratch_bytes: int | None = None,
    ) -> Any:
        """The transducer loss on `logits` (B, T, L + 1, D), as `nativeops.torch.rnnt_loss` has it.

        A negative `blank` counts from D. `reduction` is "none", "sum", or "mean" over B.
        """
        values, framework = locals().copy(), self.framework
        convert.choice("reduction", reduction, {"none": 0, "mean": 1, "sum": 2})
        values |= {
            "scores": logits,
            "lengths": logit_lengths,
            "target_lens": target_lengths,
            "kind": "logits"
            if convert.flag("fused_log_softmax", fused_log_softmax)
            else "log_prob",
            "clamp": max(convert.real("clamp", clamp), 0.0),
        }
        out = framework.call("transducer_loss", values, ["loss"])
        loss = self._zeroed(out["loss"], zero_infinity)
        if reduction == "none":
            return loss
        total = framework.sum(loss)
        if reduction == "sum":
            return total
        return total / framework.clip(framework.cast(framework.extent(loss, 0), "float32"), 1, 2e9)
