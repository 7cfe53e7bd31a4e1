"""The replacement for torch.nn.functional.ctc_loss, and its operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from nativeops._core.calls import call
from nativeops._core.convert import flag
from nativeops.torch import _tensors
from nativeops.torch._composed import ctc_losses
from nativeops.torch._fallback import as_fx_leaf, is_traced, needs_pytorch
from nativeops.torch._loss import Loss, zeroed_infinity
from nativeops.torch._names import Renamed
from nativeops.torch._operator import Values, in_transform
from nativeops.torch._place import TorchPlace, is_plain
from nativeops.torch._tensors import Integers, as_tensor, budget, floats, integer, option, scalar

REDUCTIONS = ("none", "mean", "sum")
PYTORCH_NAMES = {"scores": "log_probs", "lengths": "input_lengths", "target_lens": "target_lengths"}
_RENAMED = Renamed(PYTORCH_NAMES)
# From this many labels on, passes over the scores cost more than the sweeps. Then a float32 copy of
# a 16-bit gradient is dearer than computing it anew, should d_loss turn out not to be ones.
_MANY_LABELS = 512


def padded_targets(targets: Tensor, target_lens: Tensor) -> Tensor:
    """(B, L) in int32. Concatenated targets need their lengths on the host."""
    if targets.dim() == 2:
        try:
            return _tensors.int32("targets", targets)
        except ValueError:  # which only the padding may excuse
            if target_lens.shape != targets.shape[:1]:
                raise
            real = torch.arange(targets.shape[1], device="cpu") < target_lens.cpu()[:, None]
            return _tensors.int32("targets", targets.where(real, 0))
    if targets.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("targets is concatenated, but a CUDA graph needs it padded to (B, L)")
    counts = target_lens.cpu()
    _tensors.check_range("target_lens", counts, len(targets))
    if int(counts.sum()) != len(targets):
        raise ValueError(
            f"targets is concatenated and has {len(targets)} labels, but target_lens adds up to "
            f"{int(counts.sum())}"
        )
    width = max(counts.tolist(), default=0)
    index = (counts.cumsum(0) - counts)[:, None] + torch.arange(width, device="cpu")
    index = _tensors.to_device("target_lens", index.clamp(max=len(targets) - 1), targets.device)
    return _tensors.int32("targets", targets)[index]


def _prepare(given: Values, place: TorchPlace) -> Tensor | None:
    """Makes the arguments those of a sum, as C takes them. Gives each loss's share of a mean."""
    frames, batch, _ = given["scores"].shape
    counts = _tensors.int32("target_lens", given["target_lens"])
    if counts.shape != (batch,):
        raise ValueError(f"target_lens has {len(counts)} entries, expected B = {batch}")
    targets, lengths = padded_targets(given["targets"], counts), given["lengths"]
    place.check_lengths("lengths", lengths, frames)
    place.check_lengths("target_lens", counts, targets.shape[1])
    for name, value in (("targets", targets), ("lengths", lengths), ("target_lens", counts)):
        given[name] = _tensors.to_device(name, _tensors.int32(name, value), place.torch_device)
    if not given["for_mean"]:
        return None
    shares: Tensor = given["target_lens"].clamp(min=1).float().mul_(batch).reciprocal_()
    given["d_loss"] = shares if given["d_loss"] is None else shares * given["d_loss"]
    given["for_mean"] = False
    return shares


class _Ctc(Loss):
    """`for_mean` divides each loss by B and its target's length.

    The mean is then a sum, whose backward passes ones, so that the gradient needs no scaling.
    """

    has_plans = True

    def rounds_gradient(self, given: Values) -> bool:
        scores = given["scores"]
        is_narrow = scores.dtype is not torch.float32
        return is_narrow and (given["d_loss"] is not None or scores.shape[-1] >= _MANY_LABELS)

    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        with _RENAMED:
            shares = _prepare(given, place)
            call(self.entry, place, given | {"no_label_loop": not given["label_loop"]}, outputs)
        if shares is not None:
            outputs["loss"] *= shares

    def run_unwatched(self, values: Sequence[Any]) -> Sequence[Tensor]:
        """Prepares ahead of the operator, which is left with just the C call, and gets a plan."""
        # For 16-bit scores, the d_loss of a mean would change the dtype of d_scores.
        if values[0].dtype is not torch.float32 or not all(map(is_plain, values[:4])):
            return self._dispatch(values)
        given = dict(zip(self.names, values, strict=True))
        with _RENAMED:
            shares = _prepare(given, TorchPlace(values[0].device))
            results = super().run_unwatched(list(given.values()))
        if shares is not None:
            results[0].mul_(shares)
        return results


_ARGUMENTS = (
    "Tensor scores, Tensor targets, Tensor lengths, Tensor target_lens, Tensor? d_loss, str kind, "
    "int blank, bool label_loop, bool for_mean, bool gradient, int? max_scratch_bytes"
)
_BACKWARD = _Ctc("ctc_loss", f"ctc_loss_backward({_ARGUMENTS})", "loss d_scores")
_CTC = _Ctc("ctc_loss", f"ctc_loss({_ARGUMENTS})", "loss d_scores", _BACKWARD)
_SCORES, _KIND = _CTC.entry.inputs["scores"], _CTC.entry.inputs["kind"]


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
        targets: (B, L) padded, or all concatenated. No label may be `blank`.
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
    option("reduction", reduction, REDUCTIONS)
    batched = not isinstance(log_probs, Tensor) or log_probs.dim() != 2
    scores = log_probs if batched else log_probs.unsqueeze(1)
    scores = floats("log_probs", scores, _SCORES.rank, None, _SCORES.dtypes)
    labels = as_tensor("targets", targets)
    if labels is None or labels.dim() not in (1, 2):
        raise ValueError("targets must be (B, L), or concatenated into one dimension")
    if not batched and labels.dim() == 1:
        labels = labels.unsqueeze(0)
    loss: Tensor = _CTC(
        scores=scores,
        targets=labels,
        lengths=_vector("input_lengths", input_lengths),
        target_lens=_vector("target_lengths", target_lengths),
        kind=scalar(_KIND, kind),
        blank=integer("blank", blank),
        label_loop=flag("label_loop", label_loop),
        for_mean=reduction == "mean",
        max_scratch_bytes=budget(max_scratch_bytes),
    )["loss"]
    if flag("zero_infinity", zero_infinity):
        loss = zeroed_infinity(loss)
    if reduction != "none":
        return loss.sum()
    return loss if batched else loss.squeeze(0)


def _check_targets(targets: Tensor, counts: Tensor, labels: int, blank: int) -> None:
    """What the kernels refuse. PyTorch would read outside the scores."""
    with _RENAMED:
        rows = padded_targets(targets, _tensors.int32("target_lens", counts))
    for b, (row, count) in enumerate(zip(rows.tolist(), counts.int().tolist(), strict=False)):
        for index, label in enumerate(row[:count]):
            if label == blank or not 0 <= label < labels:
                raise ValueError(
                    f"targets[{b}, {index}] is {label}, which is the blank or outside "
                    f"0..{labels - 1}"
                )


class CTCLoss(nn.CTCLoss):
    """A torch.nn.CTCLoss with the arguments of `ctc_loss`, and with `LSTM`'s fallback."""

    kind = "log_prob"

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
        self.reduction = option("reduction", reduction, REDUCTIONS)
        self.zero_infinity = flag("zero_infinity", zero_infinity)
        self.kind = scalar(_KIND, kind)

    def forward(
        self,
        log_probs: Tensor,
        targets: Integers,
        input_lengths: Integers,
        target_lengths: Integers,
    ) -> Tensor:
        """The loss."""
        rest = targets, input_lengths, target_lengths
        if isinstance(log_probs, Tensor) and needs_pytorch(self, log_probs):
            return self._run_in_pytorch(log_probs, *rest)
        if isinstance(log_probs, fx.Proxy):
            return as_fx_leaf(self, CTCLoss, log_probs, *rest)
        options = (self.blank, self.reduction, self.zero_infinity)
        return ctc_loss(log_probs, *rest, *options, kind=self.kind)

    def _run_in_pytorch(
        self,
        log_probs: Tensor,
        targets: Integers,
        input_lengths: Integers,
        target_lengths: Integers,
    ) -> Tensor:
        scores = log_probs.unsqueeze(1) if log_probs.dim() == 2 else log_probs
        if scores.dim() != 3 or not scores.is_floating_point():
            floats("log_probs", scores, 3)  # raises
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        labels = as_tensor("targets", targets)
        labels = labels.reshape(1, -1) if log_probs.dim() == 2 else labels
        lengths = _vector("input_lengths", input_lengths)
        counts = _vector("target_lengths", target_lengths)
        blank = self.blank + scores.shape[2] if self.blank < 0 else self.blank
        if not (is_traced() or in_transform() or scores.is_meta):
            _check_targets(labels.cpu(), counts.cpu(), scores.shape[2], blank)
        labels, counts = labels.to(scores.device, torch.int64), counts.long()
        loss = ctc_losses(scores, labels, lengths, counts, self.kind, blank)
        loss = zeroed_infinity(loss) if self.zero_infinity else loss
        if self.reduction == "mean":
            return (loss / counts.to(loss).clamp(min=1)).mean()
        return loss.sum() if self.reduction == "sum" or log_probs.dim() == 2 else loss
