"""The transducer loss with its joiner fused in."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nativeops._core.calls import call, is_recording
from nativeops._core.context import is_checked
from nativeops._core.convert import flag
from nativeops.torch._ctc import REDUCTIONS
from nativeops.torch._loss import scaled, zero_gradients, zeroed_infinity
from nativeops.torch._names import Renamed
from nativeops.torch._operator import Operator, Values, in_transform, kept
from nativeops.torch._place import TorchPlace
from nativeops.torch._tensors import Integers, admit, budget, option
from nativeops.torch._transducer import check_on_host, target_rows

_INPUTS = ("encoder", "predictor", "weight", "bias")
_PYTORCH_NAMES = {"target_lens": "target_lengths"}


class _Joint(Operator):
    """The flag `for_x` asks for d_x. With `summed` the loss is one number, the batch's sum.

    d_weight sums over the sequences, each times its d_loss. So only for one number can forward
    compute the gradients, which backward then scales. Otherwise backward starts anew.
    """

    def wanted(self, given: Values) -> Iterable[str]:
        return ["loss"] + [f"d_{name}" for name in _INPUTS if given[f"for_{name}"]]

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        outputs = super().allocate(given, place)
        return outputs | {"loss": outputs["loss"].new_empty(())} if given["summed"] else outputs

    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        if given["summed"] and given["d_loss"] is not None:
            given["d_loss"] = given["d_loss"].expand(len(given["encoder"]))
        with Renamed(_PYTORCH_NAMES):
            check_on_host(given, place, given["encoder"].shape[1])
            loss = call(self.entry, place, given, outputs | {"loss": None})["loss"]
        loss = zeroed_infinity(loss) if given["zero_infinity"] else loss
        outputs["loss"].copy_(loss.sum() if given["summed"] else loss)

    def request(self, given: Values, is_direct: bool) -> None:
        is_early = given["summed"] and not in_transform()
        for name in _INPUTS:
            needs_gradient = given[name] is not None and given[name].requires_grad
            given[f"for_{name}"] = is_early and needs_gradient

    def keep(self, ctx: Any, given: Values, outputs: Values) -> None:
        gradients = {name: each for name, each in outputs.items() if name != "loss"}
        ctx.mark_non_differentiable(*gradients.values())
        super().keep(ctx, given | gradients, outputs)

    def differentiate(self, ctx: Any, gradients: Values, needed: list[str]) -> Values:
        d_loss = gradients["d_loss"]
        if d_loss is None:
            return zero_gradients(ctx, needed)
        given = kept(ctx)
        is_early = all(given[f"for_{name}"] for name in needed)
        # Those three are to see the call of backward.
        if is_early and not (torch.is_grad_enabled() or is_checked() or is_recording()):
            return {f"d_{name}": scaled(given[f"d_{name}"], d_loss) for name in needed}
        assert self.gradient
        flags = {f"for_{name}": name in needed for name in _INPUTS}
        return self.gradient(**given | flags | {"d_loss": d_loss})


_ARGUMENTS = (
    "Tensor encoder, Tensor predictor, Tensor weight, Tensor? bias, Tensor targets, "
    "Tensor? lengths, Tensor? target_lens, Tensor? d_loss, str activation, int blank, "
    "bool monotonic, float delay_penalty, bool zero_infinity, bool summed, bool for_encoder, "
    "bool for_predictor, bool for_weight, bool for_bias, int? max_scratch_bytes"
)
_ENTRY, _OUTPUTS = "joint_transducer_loss", "loss d_encoder d_predictor d_weight d_bias"
_BACKWARD = _Joint(_ENTRY, f"{_ENTRY}_backward({_ARGUMENTS})", _OUTPUTS)
_JOINT = _Joint(_ENTRY, f"{_ENTRY}({_ARGUMENTS})", _OUTPUTS, _BACKWARD)


def joint_rnnt_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Integers,
    lengths: Integers | None,
    target_lengths: Integers | None,
    blank: int = -1,
    reduction: str = "mean",
    *,
    activation: str = "tanh",
    zero_infinity: bool = False,
    monotonic: bool = False,
    delay_penalty: float = 0.0,
    max_scratch_bytes: int | None = None,
) -> Tensor:
    """`rnnt_loss` on linear(activation(encoder[:, :, None] + predictor[:, None]), weight, bias).

    It is exact and in float32, and never holds those logits or activations whole. The arguments
    that are not listed are `rnnt_loss`'s.

    Args:
        encoder: (B, T, J).
        predictor: (B, L + 1, J), where position u has seen u labels.
        weight: (D, J), as in torch.nn.Linear.
        bias: (D), or None.
        lengths: (B), the frames of each sequence.
        reduction: "mean" over B, "sum", or "none", whose backward computes the logits once more.
        activation: "tanh" or "relu".
    """
    option("reduction", reduction, REDUCTIONS)
    with Renamed(_PYTORCH_NAMES):
        given = admit(
            _JOINT.entry,
            encoder=encoder,
            predictor=predictor,
            weight=weight,
            bias=bias,
            targets=target_rows(targets),
            lengths=lengths,
            target_lens=target_lengths,
            activation=activation,
            blank=blank,
            monotonic=monotonic,
            delay_penalty=delay_penalty,
        )
    loss: Tensor = _JOINT(
        **given,
        zero_infinity=flag("zero_infinity", zero_infinity),
        summed=reduction != "none",
        max_scratch_bytes=budget(max_scratch_bytes),
    )["loss"]
    return loss / max(encoder.shape[0], 1) if reduction == "mean" else loss
