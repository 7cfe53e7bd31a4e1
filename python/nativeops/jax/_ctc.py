"""The replacement for optax.ctc_loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nativeops._core.descriptions import ENTRIES
from nativeops.jax._adapter import JAX
from nativeops.jax._call import alike


def _is_real(name: str, paddings: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    if jnp.shape(paddings) != shape:
        raise ValueError(f"{name} has shape {jnp.shape(paddings)}, expected {shape}")
    return jnp.asarray(paddings) == 0


@jax.custom_vjp
def _permuted(frames: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.take_along_axis(frames, order[:, :, None], 1)


# JAX's own gradient is a scatter, which XLA fails to partition inside a branch.
_permuted.defvjp(
    lambda frames, order: (_permuted(frames, order), order),
    lambda order, gradient: (_permuted(gradient, jnp.argsort(order, 1)), None),
)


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

    given = {"scores": logits, "targets": labels}
    values = {
        name: JAX.tensor_for(ENTRIES["ctc_loss"].inputs[name], v) for name, v in given.items()
    }
    values = alike(values | {"target_lens": counts, "real": real})
    scores, real = values.pop("scores"), values.pop("real")

    def of(scores: jax.Array) -> Any:
        options = {"kind": "logits", "blank": blank_id, "batch_major": True}
        tensors = values | {"scores": scores, "lengths": real.sum(1)}
        return JAX.call("ctc_loss", ["loss"], **tensors, **options)["loss"]

    def with_real_frames_first(scores: jax.Array) -> Any:
        return of(_permuted(scores, jnp.argsort(~real, 1)))

    has_holes = (real[:, 1:] > real[:, :-1]).any()
    if isinstance(has_holes, jax.core.Tracer):
        return jnp.asarray(jax.lax.cond(has_holes, with_real_frames_first, of, scores))
    return jnp.asarray(with_real_frames_first(scores) if has_holes else of(scores))
