"""The transducer operations on NumPy arrays, which are batch-major.

Their parameters have C's names, so each function hands over its `locals()`.
"""

from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from nativeops._core import convert
from nativeops._core.calls import call
from nativeops._core.descriptions import ENTRIES
from nativeops._core.memory import Array
from nativeops._core.place import HOST


@dataclass(eq=False, slots=True)
class TransducerResult:
    """The result of `transducer_loss`.

    Attributes:
        loss: (B), +inf for a sequence without a path.
        status: (B) values of `Status`.
        d_scores: the derivative of the sum over b of d_loss[b] loss[b], or None.
    """

    loss: Array
    status: Array
    d_scores: Array | None = None


@dataclass(eq=False, slots=True)
class TransducerAlignResult:
    """The cheapest paths.

    Attributes:
        frames: (B, L), the frame on which each label is emitted; -1 in padding and without a path.
        cost: (B), +inf without a path.
        status: (B) values of `Status`.
    """

    frames: Array
    cost: Array
    status: Array


@dataclass(eq=False, slots=True)
class JointTransducerResult:
    """The result of `joint_transducer_loss`: as `TransducerResult`, with a gradient per input."""

    loss: Array
    status: Array
    d_encoder: Array | None = None
    d_predictor: Array | None = None
    d_weight: Array | None = None
    d_bias: Array | None = None


def _call(name: str, values: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
    targets, lens = convert.label_rows(
        "targets", values["targets"], "target_lens", values["target_lens"]
    )
    values = values | {"targets": targets, "target_lens": lens}
    return call(ENTRIES[name], HOST, values, dict.fromkeys(outputs))


def transducer_loss(
    scores: ArrayLike,
    targets: ArrayLike,
    lengths: ArrayLike | None = None,
    target_lens: ArrayLike | None = None,
    *,
    kind: str,
    blank: int = 0,
    monotonic: bool = False,
    durations: ArrayLike | None = None,
    sigma: float = 0.0,
    delay_penalty: float = 0.0,
    gradient: bool = True,
    d_loss: ArrayLike | None = None,
    max_scratch_bytes: int | None = None,
) -> TransducerResult:
    """The RNN-T, monotonic or TDT loss of each sequence, with its gradient.

    Args:
        scores: (B, T, L + 1, D), where scores[b, t, u] is for frame t after u labels. With K
            durations a row has D + K entries.
        targets: (B, L), or a list of rows. No label may be `blank`.
        lengths: (B) in 0..T; T when absent.
        target_lens: (B) in 0..L; L when absent.
        kind: what `scores` holds: "cost", "log_prob", or "logits" (the log-softmax is fused in).
        blank: the blank's label. A negative one counts from D.
        monotonic: whether a label takes a frame, as a blank does.
        durations: for TDT, the frames that a step may take, such as [0, 1, 2, 3, 4].
        sigma: with `durations`, a cost for every step.
        delay_penalty: a label on frame t costs delay_penalty * (t - (length - 1) / 2) more.
        gradient: whether to give `d_scores`.
        d_loss: (B), each sequence's factor in the gradient; ones when absent.
        max_scratch_bytes: a memory budget; a smaller one takes fewer sequences at once.
    """
    wanted = ["d_scores"] if convert.flag("gradient", gradient) else []
    return TransducerResult(**_call("transducer_loss", locals(), wanted))


def transducer_align(
    scores: ArrayLike,
    targets: ArrayLike,
    lengths: ArrayLike | None = None,
    target_lens: ArrayLike | None = None,
    *,
    kind: str,
    blank: int = 0,
    monotonic: bool = False,
    durations: ArrayLike | None = None,
    sigma: float = 0.0,
    delay_penalty: float = 0.0,
    max_scratch_bytes: int | None = None,
) -> TransducerAlignResult:
    """The cheapest path of each sequence, for `transducer_loss`'s arguments."""
    return TransducerAlignResult(**_call("transducer_align", locals(), ["frames"]))


def joint_transducer_loss(
    encoder: ArrayLike,
    predictor: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    targets: ArrayLike,
    lengths: ArrayLike | None = None,
    target_lens: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    blank: int = 0,
    monotonic: bool = False,
    delay_penalty: float = 0.0,
    gradient: bool = True,
    d_loss: ArrayLike | None = None,
    max_scratch_bytes: int | None = None,
) -> JointTransducerResult:
    """`transducer_loss` on activation(encoder[b, t] + predictor[b, u]) @ weight.T + bias.

    Those logits are never held whole. The other arguments are `transducer_loss`'s.

    Args:
        encoder: (B, T, J).
        predictor: (B, L + 1, J).
        weight: (D, J).
        bias: (D), or None.
        activation: "tanh" or "relu".
    """
    wanted = ["d_encoder", "d_predictor", "d_weight"] + ([] if bias is None else ["d_bias"])
    wanted = wanted if convert.flag("gradient", gradient) else []
    return JointTransducerResult(**_call("joint_transducer_loss", locals(), wanted))
