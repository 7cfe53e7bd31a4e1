"""Trains an LSTM with the full-sum loss in JAX, on generated data, with new automata each step.

Run `python examples/jax/train_with_jax.py` where jax and nativeops are installed.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import nativeops
import nativeops.jax

FRAMES, BATCH, CELLS, LABELS, MAX_TARGET, STEPS = 24, 16, 32, 6, 5, 200
# A CTC automaton has at most 2 L + 2 states, and a few edges into each.
EDGES_EACH = 4 * (2 * MAX_TARGET + 2)
PAD_TO = {
    "labels": LABELS,
    "states_each": 2 * MAX_TARGET + 2,
    "edges_each": EDGES_EACH,
    "edges": BATCH * EDGES_EACH,
}

Parameters = dict[str, jax.Array]
traces = 0


def make_batch(rng: np.random.Generator) -> tuple[NDArray[np.float32], jax.Array, nativeops.Fsa]:
    """Noisy one-hot frames: each label is shown for three frames, after a pause of one."""
    targets = rng.integers(1, LABELS, (BATCH, MAX_TARGET))
    target_lens = rng.integers(1, MAX_TARGET + 1, BATCH)
    shown = np.zeros((FRAMES, BATCH), int)
    shown[: 4 * MAX_TARGET] = np.repeat(targets.T, 4, axis=0)
    shown[::4] = 0
    x = np.eye(LABELS)[shown] + 0.2 * rng.standard_normal((FRAMES, BATCH, LABELS))
    lengths = jnp.asarray(4 * target_lens + 1)
    return x.astype(np.float32), lengths, nativeops.ctc_fsa(targets, target_lens)


def mean_loss(
    parameters: Parameters, x: jax.Array, lengths: jax.Array, fsa: nativeops.jax.PreparedFsa
) -> jax.Array:
    y, _, _ = nativeops.jax.lstm2(x @ parameters["w_in"], parameters["w"], lengths=lengths)
    loss = nativeops.jax.full_sum_loss(y @ parameters["w_out"], fsa, lengths, kind="logits")
    return jnp.mean(loss)


@jax.jit
def train_step(
    parameters: Parameters, x: jax.Array, lengths: jax.Array, fsa: nativeops.jax.PreparedFsa
) -> tuple[Parameters, jax.Array]:
    global traces
    traces += 1  # this body runs only when JAX compiles it
    loss, gradients = jax.value_and_grad(mean_loss)(parameters, x, lengths, fsa)
    return jax.tree.map(lambda p, g: p - 0.3 * g, parameters, gradients), loss


def main() -> int:
    rng = np.random.default_rng(0)
    shapes = {"w_in": (LABELS, 4 * CELLS), "w": (CELLS, 4 * CELLS), "w_out": (CELLS, LABELS)}
    parameters = {
        name: jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape), jnp.float32)
        for name, shape in shapes.items()
    }
    losses = []
    for step in range(STEPS + 1):
        x, lengths, fsa = make_batch(rng)
        parameters, loss = train_step(parameters, x, lengths, nativeops.jax.prepare(fsa, **PAD_TO))
        losses.append(float(loss))
        if step % 40 == 0:
            print(f"step {step:3}: {fsa.num_edges} edges, loss {losses[-1]:.3f}")
    print(f"compilations: {traces}")
    return 0 if traces == 1 and losses[-1] < losses[0] / 10 else 1


if __name__ == "__main__":
    sys.exit(main())
