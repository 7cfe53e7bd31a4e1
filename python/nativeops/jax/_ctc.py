"""The replacement for optax.ctc_loss."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nativeops._traced.losses import Losses
from nativeops.jax._framework import JAX


def _is_real(name: str, paddings: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    if jnp.shape(paddings) != shape:
        raise ValueError(f"{name} has shape {jnp.shape(paddings)}, expected {shape}")
    return jnp.asarray(paddings) == 0


def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
) -> jax.Array:
    """The (B) CTC losses in float32, with the arguments of optax.ctc_loss.

    A sequence without a path has loss +inf and gradient 0.

    Args:
        logits: (B, T, D).
        logit_paddings: (B, T): 1 on the frames to leave out, wherever they are, and otherwise 0.
        labels: (B, L). No label may be `blank_id`.
        label_paddings: (B, L): for each sequence zeros, then ones.
        blank_id: The blank's label. A negative one counts from D.
    """
    if jnp.ndim(logits) != 3:
        raise ValueError(f"logits has shape {jnp.shape(logits)}, expected (B, T, D)")
    if jnp.ndim(labels) != 2:
        raise ValueError(f"labels has shape {jnp.shape(labels)}, expected (B, L)")
    real = _is_real("logit_paddings", logit_paddings, jnp.shape(logits)[:2])
    counts = _is_real("label_paddings", label_paddings, jnp.shape(labels)).sum(1)

    def of(scores: ArrayLike) -> jax.Array:
        values = {
            "scores": scores,
            "targets": labels,
            "lengths": real.sum(1),
            "target_lens": counts,
        }
        loss: jax.Array = Losses(JAX).ctc(values, blank_id, batch_major=True)
        return loss

    def with_real_frames_first(scores: ArrayLike) -> jax.Array:
        return of(jnp.take_along_axis(scores, jnp.argsort(~real, 1)[:, :, None], 1))

    has_holes = (real[:, 1:] > real[:, :-1]).any()
    if isinstance(has_holes, jax.core.Tracer):
        loss: jax.Array = jax.lax.cond(has_holes, with_real_frames_first, of, logits)
        return loss
    return with_real_frames_first(logits) if has_holes else of(logits)
