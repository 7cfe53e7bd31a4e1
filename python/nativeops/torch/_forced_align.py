"""The replacements for torchaudio's functions of forced alignment."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from nativeops._core.convert import integer
from nativeops._core.status import Status
from nativeops.torch._adapter import TORCH
from nativeops.torch._ctc import with_pytorchs_names
from nativeops.torch._ctc_operators import CTC_ALIGN
from nativeops.torch._tensors import Integers, as_tensor, floats


@dataclass
class TokenSpan:
    """A token's frames, from `start` to before `end`, and its mean score."""

    token: int
    start: int
    end: int
    score: float

    def __len__(self) -> int:
        return self.end - self.start


def _why_not(status: int, target: Tensor, frames: int) -> Exception:
    needed = len(target) + int((target[1:] == target[:-1]).sum())
    if status == Status.BAD_INDEX:
        return ValueError("a length or a target is out of range, or a target is the blank")
    if status == Status.NOT_FINITE:
        return RuntimeError("log_probs holds a NaN or +inf: nativeops.checked() names it")
    if frames < needed:
        return RuntimeError(
            f"targets length is too long for CTC: it needs {needed} frames, and log_probs has "
            f"{frames}"
        )
    return RuntimeError("log_probs gives every alignment a probability of 0")


@with_pytorchs_names
def forced_align(
    log_probs: Tensor,
    targets: Integers,
    input_lengths: Integers | None = None,
    target_lengths: Integers | None = None,
    blank: int = 0,
) -> tuple[Tensor, Tensor]:
    """The replacement for torchaudio.functional.forced_align, for any batch size.

    A sequence that cannot be aligned is an error; `ctc_align` gives it a status instead.

    Args:
        log_probs: (B, T, D).
        targets: (B, L). No label may be `blank`.
        input_lengths: (B); T by default.
        target_lengths: (B); L by default.
        blank: The blank's label.

    Returns:
        Each frame's label and its log-probability, both (B, T). In padding they are the blank and
        0, so a whole row can go to `merge_tokens`.
    """
    is_double = isinstance(log_probs, Tensor) and log_probs.dtype is torch.float64
    dtypes = CTC_ALIGN.entry.inputs["scores"].dtypes
    scores = floats("log_probs", log_probs.float() if is_double else log_probs, 3, None, dtypes)
    targets = as_tensor("targets", targets)
    lengths = as_tensor("input_lengths", input_lengths)
    counts = as_tensor("target_lengths", target_lengths)
    path = TORCH.ctc_align(
        scores.transpose(0, 1), targets, lengths, counts, kind="log_prob", blank=blank
    )
    for b, status in enumerate(path.status.tolist()):
        if status != Status.OK:
            target = targets[b] if counts is None else targets[b, : int(counts[b])]
            frames = scores.shape[1] if lengths is None else int(lengths[b])
            cause = _why_not(status, target, frames)
            raise type(cause)(f"in sequence {b}, {cause}")
    padding = path.labels.T < 0
    labels = path.labels.T.long().masked_fill(padding, blank % log_probs.shape[2]).contiguous()
    found = log_probs.detach().gather(2, labels[..., None])[..., 0].masked_fill(padding, 0)
    return labels.int() if targets.dtype is torch.int32 else labels, found.contiguous()


def merge_tokens(tokens: Tensor, scores: Tensor, blank: int = 0) -> list[TokenSpan]:
    """The replacement for torchaudio.functional.merge_tokens: each run of a token but the blank.

    Args:
        tokens: (T), a row of `forced_align`'s labels.
        scores: (T), of which each span gets the mean.
        blank: The blank's label.
    """
    if tokens.dim() != 1 or tokens.shape != scores.shape:
        raise ValueError(
            f"tokens and scores must both have the shape (T), got {tuple(tokens.shape)} and "
            f"{tuple(scores.shape)}"
        )
    runs, run_of, sizes = tokens.cpu().unique_consecutive(return_inverse=True, return_counts=True)
    means = run_of.bincount(scores.detach().cpu().double()) / sizes
    ends, kept = sizes.cumsum(0), runs != integer("blank", blank)
    return list(
        map(TokenSpan, *(each[kept].tolist() for each in (runs, ends - sizes, ends, means)))
    )
