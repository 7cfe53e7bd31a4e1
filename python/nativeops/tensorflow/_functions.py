"""The functions that only TensorFlow has, or has in a form of its own."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from nativeops._core import convert
from nativeops._traced.losses import Losses
from nativeops.tensorflow._framework import TENSORFLOW
from nativeops.tensorflow._ops import OPS, refuse_xla

Function = TypeVar("Function", bound=Callable[..., Any])


def as_written(function: Function) -> Function:
    """Keeps AutoGraph out: nothing here branches on a tensor, and it would add to `locals()`."""
    kept: Function = tf.autograph.experimental.do_not_convert(function)
    return kept


@as_written
def ctc_loss(
    labels: Any,
    logits: Any,
    label_length: Any,
    logit_length: Any,
    logits_time_major: bool = True,
    blank_index: int | None = None,
    *,
    unique: Any = None,
    name: str | None = None,
) -> Any:
    """The (B) CTC losses in float32, with the arguments of tf.nn.ctc_loss.

    A sequence without a path has loss +inf and gradient 0.

    Args:
        labels: (B, L), padded; or a SparseTensor. No label may be `blank_index`.
        logits: (T, B, D), or (B, T, D) without `logits_time_major`.
        label_length: (B). None for sparse labels.
        logit_length: (B).
        logits_time_major: Which of the two shapes `logits` has.
        blank_index: The blank's label. A negative one counts from D. By default 0, but sparse
            labels need it.
        unique: Not needed, and ignored.
        name: A name scope for the ops.
    """
    with tf.name_scope(name or "ctc_loss"):
        if isinstance(labels, tf.SparseTensor):
            if blank_index is None:
                raise ValueError("blank_index must be given when labels is a SparseTensor")
            labels = tf.sparse.reorder(labels)
            rows = tf.RaggedTensor.from_value_rowids(
                labels.values, labels.indices[:, 0], labels.dense_shape[0]
            )
            labels, label_length = rows.to_tensor(), rows.row_lengths()
        values = {"scores": logits, "lengths": logit_length}
        values |= {"targets": labels, "target_lens": label_length}
        batch_major = not convert.flag("logits_time_major", logits_time_major)
        return Losses(TENSORFLOW).ctc(
            values, 0 if blank_index is None else blank_index, batch_major
        )


@as_written
def fast_baum_welch_staircase(
    am_scores: Any,
    seq_lens: Any,
    *,
    frame_lens: Any = None,
    with_loop: bool = False,
    max_skip: Any = None,
    start_max_skip: Any = None,
    end_max_skip: Any = None,
    max_scratch_bytes: int | None = None,
) -> tuple[Any, Any]:
    """(fwdbwd, obs_scores) of `nativeops.fast_baum_welch_staircase`, without a gradient.

    The automata are built when the graph runs, so the lengths and skips may be symbolic.
    """
    refuse_xla()
    given = {"max_skip": max_skip, "start_max_skip": start_max_skip, "end_max_skip": end_max_skip}
    skips = {
        name: tf.reshape(TENSORFLOW.numbers(name, 0 if skip is None else skip, "integers"), [-1])
        for name, skip in given.items()
    }
    seq_lens = TENSORFLOW.numbers("seq_lens", seq_lens, "integers")
    with_loop = convert.flag("with_loop", with_loop)
    edges, weights, states = OPS.nativeops_staircase_fsa(seq_lens, **skips, with_loop=with_loop)
    name, lens = ("seq_lens", seq_lens) if frame_lens is None else ("frame_lens", frame_lens)
    counts, frames = TENSORFLOW.numbers(name, lens, "integers"), tf.shape(am_scores)[0]
    within = tf.reduce_all((counts >= 0) & (counts <= frames))
    with tf.control_dependencies(
        [tf.debugging.Assert(within, [f"{name} is outside 0..T:", counts])]
    ):
        float_idx = tf.range(frames)[:, None] < counts
    return Losses(TENSORFLOW).fast_baum_welch(
        am_scores, edges, weights, states, float_idx, max_scratch_bytes=max_scratch_bytes
    )
