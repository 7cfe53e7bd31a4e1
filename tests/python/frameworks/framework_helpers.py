"""TensorFlow and JAX behind one face, and a task for a small recogniser."""

import os

import numpy as np


class Jax:
    def __init__(self):
        import jax

        import nativeops.jax

        self.jax, self.ops, self.tensor = jax, nativeops.jax, jax.numpy.asarray
        self.errors = (ValueError, jax.errors.JaxRuntimeError)

    def compiled(self, function, inputs):
        return self.jax.jit(function)

    def pulled_back(self, function):
        """(floats, others, incoming) to the outputs and the floats' gradients."""

        def both(floats, others, incoming):
            outputs, pull_back = self.jax.vjp(lambda floats: function(**floats, **others), floats)
            return outputs, pull_back(incoming)[0]

        return both


class TensorFlow:
    def __init__(self):
        import tensorflow as tf

        import nativeops.tensorflow

        if os.environ["JAX_PLATFORMS"] == "cpu":
            tf.config.set_visible_devices([], "GPU")
        else:
            assert tf.config.list_logical_devices("GPU")
        self.tf, self.ops, self.tensor = tf, nativeops.tensorflow, tf.constant
        self.errors = (ValueError, tf.errors.InvalidArgumentError)

    def compiled(self, function, inputs):
        """Not even the ranks are known."""
        tf = self.tf
        specs = tf.nest.map_structure(lambda each: tf.TensorSpec(None, each.dtype), inputs)
        return tf.function(lambda *given: function(*given), specs)

    def pulled_back(self, function):
        def both(floats, others, incoming):
            with self.tf.GradientTape() as tape:
                tape.watch(floats)
                outputs = function(**floats, **others)
            return outputs, tape.gradient(outputs, floats, incoming)

        return both


def close(actual, expected, atol=1e-5):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), 1e-5, atol)


FRAMES, LABELS, LONGEST = 16, 5, 4


def utterances(rng, count):
    """x (B, T, LABELS), its lengths, targets and theirs. A label is three noisy frames."""
    targets = rng.integers(1, LABELS, (count, LONGEST), np.int32)
    target_lens = rng.integers(1, LONGEST + 1, count, np.int32)
    shown = np.repeat(targets, 4, axis=1)
    shown[:, ::4] = 0
    x = np.eye(LABELS)[shown] + 0.1 * rng.standard_normal((count, FRAMES, LABELS))
    return x.astype(np.float32), 4 * target_lens, targets, target_lens


def recognised(logits, lengths, targets, target_lens):
    """The share of utterances whose best frames spell the target."""
    right = 0
    for best, length, target, count in zip(
        np.argmax(logits, -1), lengths, targets, target_lens, strict=True
    ):
        labels = best[:length][np.diff(best[:length], prepend=0) != 0]
        right += labels[labels != 0].tolist() == target[:count].tolist()
    return right / len(lengths)


def initial_weights(rng, cells=24):
    shapes = {"w_in": (LABELS, 4 * cells), "w": (cells, 4 * cells), "w_out": (cells, LABELS)}
    return {k: rng.normal(0, s[0] ** -0.5, s).astype(np.float32) for k, s in shapes.items()}
