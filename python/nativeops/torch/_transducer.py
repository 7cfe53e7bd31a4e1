"""The replacement for torchaudio's rnnt_loss, and the transducers' alignment."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nativeops._core.calls import call
from nativeops._core.convert import flag
from nativeops.torch._ctc import REDUCTIONS, padded_targets
from nativeops.torch._loss import Loss, zeroed_infinity
from nativeops.torch._names import Renamed
from nativeops.torch._operator import Operator, Values
from nativeops.torch._place import TorchPlace
from nativeops.torch._tensors import Integers, admit, as_tensor, budget, integer, option, real

_TORCHAUDIO_NAMES = {
    "scores": "logits",
    "lengths": "logit_lengths",
    "target_lens": "target_lengths",
}


class TransducerAlignResult(NamedTuple):
    """What `transducer_align` returns: the fields of the NumPy function's result, as tensors."""

    frames: Tensor
    cost: Tensor
    status: Tensor


def target_rows(targets: Integers) -> Tensor:
    """The targets as a (B, L) tensor."""
    rows = as_tensor("targets", targets)
    if rows is None or rows.dim() != 2:
        got = None if rows is None else f"shape {tuple(rows.shape)}"
        raise ValueError(f"targets must be padded to (B, L), got {got}")
    return rows


def check_on_host(given: Values, place: TorchPlace, frames: int) -> None:
    """Narrows the targets, and refuses what C could only give a status for on a GPU."""
    if given["target_lens"] is not None:
        given["targets"] = padded_targets(given["targets"], given["target_lens"])
    place.check_lengths("lengths", given["lengths"], frames)
    place.check_lengths("target_lens", given["target_lens"], given["targets"].shape[1])
    durations = given.get("durations")
    if durations is not None and durations.device != place.torch_device and durations.is_cpu:
        steps = durations.flatten().tolist()
        if len(set(steps)) < len(steps) or min(steps, default=0) < 0 or not any(steps):
            raise ValueError(
                f"durations is {steps}, but they must be distinct and at least 0, and one of them "
                "above 0"
            )


class _Transducer(Loss):
    """`for_mean` divides each loss by B, so that the mean is a sum, whose backward passes ones."""

    def rounds_gradient(self, given: Values) -> bool:
        return given["scores"].dtype is not torch.float32  # a float32 copy would be too large

    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        loss, d_loss = outputs["loss"], given["d_loss"]
        share = 1 / max(len(loss), 1)
        if given["for_mean"]:
            given["d_loss"] = torch.full_like(loss, share) if d_loss is None else share * d_loss
        with Renamed(_TORCHAUDIO_NAMES):
            check_on_host(given, place, given["scores"].shape[1])
            call(self.entry, place, given, outputs)
        if given["for_mean"]:
            loss *= share


class _Align(Operator):
    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        check_on_host(given, place, given["scores"].shape[1])
        call(self.entry, place, given, outputs)


_LATTICE = (
    "Tensor scores, Tensor targets, Tensor? lengths, Tensor? target_lens, Tensor? durations, "
    "str kind, int blank, bool monotonic, float sigma, float delay_penalty, int? max_scratch_bytes"
)
_ARGUMENTS = f"{_LATTICE}, float clamp, Tensor? d_loss, bool for_mean, bool gradient"
_BACKWARD = _Transducer(
    "transducer_loss", f"transducer_loss_backward({_ARGUMENTS})", "loss d_scores"
)
_LOSS = _Transducer("transducer_loss", f"transducer_loss({_ARGUMENTS})", "loss d_scores", _BACKWARD)
_ALIGN = _Align("transducer_align", f"transducer_align({_LATTICE})", "frames cost status")


def rnnt_loss(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers | None,
    target_lengths: Integers | None,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    zero_infinity: bool = False,
    monotonic: bool = False,
    durations: Integers | None = None,
    sigma: float = 0.0,
    delay_penalty: float = 0.0,
    max_scratch_bytes: int | None = None,
) -> Tensor:
    """The transducer loss in float32, with the arguments of torchaudio.functional.rnnt_loss.

    A sequence without a path has loss +inf and gradient 0.

    Args:
        logits: (B, T, L + 1, D). With K durations a row has D + K entries.
        targets: (B, L), padded. No label may be `blank`.
        logit_lengths: (B).
        target_lengths: (B).
        blank: The blank's label. A negative one counts from D.
        clamp: If above 0, the bound of each element of each sequence's own gradient.
        reduction: "none", "sum", or "mean" over B.
        fused_log_softmax: False if `logits` holds log-probabilities.
        zero_infinity: Gives a loss of 0 to a sequence without a path.
        monotonic: Whether a label takes a frame, as a blank does.
        durations: For TDT, the frames that a step may take, such as [0, 1, 2, 3, 4].
        sigma: With `durations`, a cost for every step.
        delay_penalty: A label on frame t costs delay_penalty * (t - (length - 1) / 2) more.
        max_scratch_bytes: A memory budget, which is met by taking fewer sequences at once.
    """
    option("reduction", reduction, REDUCTIONS)
    with Renamed(_TORCHAUDIO_NAMES):
        given = admit(
            _LOSS.entry,
            scores=logits,
            targets=target_rows(targets),
            lengths=logit_lengths,
            target_lens=target_lengths,
            durations=durations,
            monotonic=monotonic,
            sigma=sigma,
            delay_penalty=delay_penalty,
        )
    loss: Tensor = _LOSS(
        **given,
        kind="logits" if flag("fused_log_softmax", fused_log_softmax) else "log_prob",
        blank=integer("blank", blank),
        clamp=max(real("clamp", clamp), 0.0),
        for_mean=reduction == "mean",
        max_scratch_bytes=budget(max_scratch_bytes),
    )["loss"]
    if flag("zero_infinity", zero_infinity):
        loss = zeroed_infinity(loss)
    return loss if reduction == "none" else loss.sum()


class RNNTLoss(nn.Module):
    """The replacement for torchaudio.transforms.RNNTLoss, with the arguments of `rnnt_loss`."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        zero_infinity: bool = False,
        monotonic: bool = False,
        durations: Integers | None = None,
        sigma: float = 0.0,
        delay_penalty: float = 0.0,
        max_scratch_bytes: int | None = None,
    ) -> None:
        super().__init__()
        self.blank, self.clamp = integer("blank", blank), real("clamp", clamp)
        self.reduction = option("reduction", reduction, REDUCTIONS)
        self.fused_log_softmax = flag("fused_log_softmax", fused_log_softmax)
        self.zero_infinity = flag("zero_infinity", zero_infinity)
        self.monotonic = flag("monotonic", monotonic)
        self.durations = as_tensor("durations", durations)
        self.sigma, self.delay_penalty = real("sigma", sigma), real("delay_penalty", delay_penalty)
        self.max_scratch_bytes = budget(max_scratch_bytes)

    def forward(
        self, logits: Tensor, targets: Integers, logit_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        """The loss."""
        return rnnt_loss(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            self.blank,
            self.clamp,
            self.reduction,
            self.fused_log_softmax,
            zero_infinity=self.zero_infinity,
            monotonic=self.monotonic,
            durations=self.durations,
            sigma=self.sigma,
            delay_penalty=self.delay_penalty,
            max_scratch_bytes=self.max_scratch_bytes,
        )


def transducer_align(
    scores: Tensor,
    targets: Integers,
    lengths: Integers | None = None,
    target_lens: Integers | None = None,
    *,
    kind: str,
    blank: int,
    monotonic: bool = False,
    durations: Integers | None = None,
    sigma: float = 0.0,
    delay_penalty: float = 0.0,
    max_scratch_bytes: int | None = None,
) -> TransducerAlignResult:
    """`nativeops.transducer_align` for tensors, without a gradient. `targets` is (B, L).

    `blank` has no default, since that of `rnnt_loss` is -1, the last label, and NumPy's is 0.
    """
    given: dict[str, Any] = admit(
        _ALIGN.entry,
        scores=scores,
        targets=target_rows(targets),
        lengths=lengths,
        target_lens=target_lens,
        durations=durations,
        kind=kind,
        monotonic=monotonic,
        sigma=sigma,
        delay_penalty=delay_penalty,
    )
    given |= {"scores": given["scores"].detach(), "blank": integer("blank", blank)}
    return TransducerAlignResult(**_ALIGN(**given, max_scratch_bytes=budget(max_scratch_bytes)))
