"""The replacement for tf.nn.ctc_loss."""

from typing import Any

import tensorflow as tf

from nativeops._core import convert
from nativeops.tensorflow._adapter import TENSORFLOW
from nativeops.tensorflow._ops import as_written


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
        values["batch_major"] = not convert.flag("logits_time_major", logits_time_major)
        values |= {"kind": "logits", "blank": 0 if blank_index is None else blank_index}
        return TENSORFLOW.call("ctc_loss", ["loss"], **values)["loss"]
