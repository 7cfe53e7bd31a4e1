"""The replacement for torch.nn.functional.ctc_loss, and its operators."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nativeops import _call
from nativeops._convert import flag
from nativeops.torch import _loss_gradient, _tensors
from nativeops.torch._operator import Derivative, absent, define, status_for
from nativeops.torch._place import TorchPlace
from nativeops.torch._tensors import KINDS, Integers, as_tensor, budget, floats, integer, option

_REDUCTIONS = ("none", "mean", "sum")
_PYTORCH_NAMES = {
    "scores": "log_probs",
    "lengths": "input_lengths",
    "target_lens": "target_lengths",
}


@dataclass
class Forward:
    scores: Tensor
    targets: Tensor  # (B, L), or concatenated
    lengths: Tensor
    target_lens: Tensor
    d_loss: Tensor | None  # ones when absent
    kind: str
    blank: int
    label_loop: bool
    # Divides each loss by B and its target's length. The mean is then a sum, whose backward passes
    # ones to this operator, and the gradient needs no scaling.
    for_mean: bool
    gradient: bool
    max_scratch_bytes: int | None


def _padded_targets(targets: Tensor, target_lens: Tensor) -> Tensor:
    """(B, L) in int32. Concatenated targets need their lengths on the host."""
    if targets.dim() == 2:
        try:
            return _tensors.int32("targets", targets)
        except ValueError:  # which only the padding may excuse
            if target_lens.shape != targets.shape[:1]:
                raise
            real = torch.arange(targets.shape[1], device="cpu") < target_lens.cpu()[:, None]
            return _tensors.int32("targets", targets.where(real, 0))
    counts = target_lens.cpu()
    _tensors.check_lengths("target_lens", counts, len(targets))
    if int(counts.sum()) != len(targets):
        raise ValueError(
            f"targets is concatenated and has {len(targets)} labels, but target_lens adds up to "
            f"{int(counts.sum())}"
        )
    width = max(counts.tolist(), default=0)
    index = (counts.cumsum(0) - counts)[:, None] + torch.arange(width, device="cpu")
    index = _tensors.to_device(index.clamp(max=len(targets) - 1), targets.device)
    return _tensors.int32("targets", targets)[index]


def _allocate(call: Forward) -> tuple[Tensor, Tensor]:
    d_scores = _tensors.gradient_for(call.scores) if call.gradient else absent(call.scores)
    return call.scores.new_empty(call.scores.shape[1]), d_scores


def _run(call: Forward, place: TorchPlace, loss: Tensor, d_scores: Tensor) -> None:
    device = place.torch_device
    given_lens = _tensors.int32("target_lens", call.target_lens)
    if given_lens.shape != loss.shape:
        raise ValueError(f"target_lens has {len(given_lens)} entries, expected B = {len(loss)}")
    targets = _padded_targets(call.targets, given_lens)
    target_lens = _tensors.lengths_on(device, "target_lens", given_lens, targets.shape[1])
    assert target_lens is not None
    tensors = {
        "scores": _tensors.rows(call.scores),
        "lengths": _tensors.lengths_on(device, "lengths", call.lengths, len(call.scores)),
        "targets": _tensors.to_device(targets, device),
        "target_lens": target_lens,
        "loss": loss,
        "status": status_for(call.scores),
    }
    d_loss = call.d_loss
    if call.for_mean:
        share = target_lens.clamp(min=1).float().mul_(len(loss)).reciprocal_()
        d_loss = share if d_loss is None else share * d_loss
    if call.gradient:
        tensors.update(d_loss=d_loss, d_scores=d_scores)
    options = {
        "kind": _call.KINDS[call.kind],
        "blank": call.blank,
        "no_label_loop": not call.label_loop,
    }
    entry = "ctc_loss_gradient" if call.gradient else "ctc_loss"
    _call.run(entry, place, tensors, options, max_scratch_bytes=call.max_scratch_bytes)
    if call.for_mean:
        loss *= share


def _compute(call: Forward, place: TorchPlace, loss: Tensor, d_scores: Tensor) -> None:
    try:
        _run(call, place, loss, d_scores)
    except (ValueError, TypeError) as error:
        names = rf"\b({'|'.join(_PYTORCH_NAMES)})\b"
        error.args = (re.sub(names, lambda found: _PYTORCH_NAMES[found[0]], str(error)),)
        raise


_backward_operator = define("ctc_loss_backward", Forward, _allocate, _compute, outputs=2)


def _request(call: Forward) -> None:
    call.gradient = True


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[5:9]
    ctx.max_scratch_bytes = inputs[-1]
    ctx.mark_non_differentiable(output[1])
    _loss_gradient.hold(ctx, output[1])


def _backward(ctx: Any, d_loss: Tensor | None, _: None) -> tuple[Tensor, ...]:
    if d_loss is None:
        return ()
    d_scores = _loss_gradient.take(ctx, d_loss)
    if d_scores is None:
        rest = (d_loss, *ctx.options, True, ctx.max_scratch_bytes)
        d_scores = _backward_operator(*ctx.saved_tensors, *rest)[1]
    return (d_scores,)


_forward_operator = define(
    "ctc_loss",
    Forward,
    _allocate,
    _compute,
    outputs=2,
    derivative=Derivative(_request, _keep, _backward),
)


def _vector(name: str, value: Integers) -> Tensor:
    if value is None:
        raise TypeError(f"{name} must be a tensor or a tuple, got None")
    tensor = as_tensor(name, value)
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def ctc_loss(
    log_probs: Tensor,
    targets: Integers,
    input_lengths: Integers,
    target_lengths: Integers,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    kind: str = "log_prob",
    label_loop: bool = True,
    max_scratch_bytes: int | None = None,
) -> Tensor:
    """The CTC loss in float32, with the arguments of torch.nn.functional.ctc_loss.

    The gradient is the true derivative for any scores, where PyTorch's assumes a log-softmax in
    front; through one they agree. A sequence without a path has loss +inf and gradient 0.

    Args:
        log_probs: (T, B, D), or (T, D) for one sequence.
        targets: (B, L) padded, or all concatenated. None may be `blank`.
        input_lengths: (B).
        target_lengths: (B).
        blank: The blank's label.
        reduction: "none", "sum", or "mean" of the losses divided by their targets' lengths.
        zero_infinity: Gives a loss of 0 to a sequence without a path.
        kind: What `log_probs` holds: "log_prob", "cost" or "logits". The last fuses the
            log-softmax in, and is the fastest way from a network's output.
        label_loop: False leaves repeated labels unmerged.
        max_scratch_bytes: A memory budget, which is met by recomputing.
    """
    option("reduction", reduction, _REDUCTIONS)
    batched = not isinstance(log_probs, Tensor) or log_probs.dim() != 2
    scores = floats("log_probs", log_probs if batched else log_probs.unsqueeze(1), 3)
    labels = as_tensor("targets", targets)
    if labels is None or labels.dim() not in (1, 2):
        raise ValueError("targets must be (B, L), or concatenated into one dimension")
    if not batched and labels.dim() == 1:
        labels = labels.unsqueeze(0)
    loss, _ = _forward_operator(
        scores,
        labels,
        _vector("input_lengths", input_lengths),
        _vector("target_lengths", target_lengths),
        None,
        option("kind", kind, KINDS),
        integer("blank", blank),
        flag("label_loop", label_loop),
        reduction == "mean",
        False,  # gradient, which the autograd kernel sets
        budget(max_scratch_bytes),
    )
    if flag("zero_infinity", zero_infinity):
        loss = _loss_gradient.zeroed_infinity(loss)
    if reduction != "none":
        return loss.sum()
    return loss if batched else loss.squeeze(0)


class CTCLoss(nn.Module):
    """The replacement for torch.nn.CTCLoss. Its arguments are those of `ctc_loss`."""

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        kind: str = "log_prob",
    ) -> None:
        super().__init__()
        self.blank = integer("blank", blank)
        self.reduction = option("reduction", reduction, _REDUCTIONS)
        self.zero_infinity = flag("zero_infinity", zero_infinity)
        self.kind = option("kind", kind, KINDS)

    def forward(
        self,
        log_probs: Tensor,
        targets: Integers,
        input_lengths: Integers,
        target_lengths: Integers,
    ) -> Tensor:
        """The loss."""
        options = (self.blank, self.reduction, self.zero_infinity)
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options, kind=self.kind)
