"""The ctypes and JAX examples."""

import importlib

import jax
import numpy as np
import pytest

import nativeops
from nativeops import capi
from support import ROOT, ctc_inputs, lstm_inputs, normal, python


def test_ctypes_example_needs_no_package():
    done = python("-I", "-S", ROOT / "examples/ctypes/ctc_with_ctypes.py", capi.library_path())
    assert "loss 1.68640" in done.stdout
    assert "gradient of frame 0: +0.133 -0.467 +0.333" in done.stdout


def test_the_descriptions_alone_serve_an_lstm_too(rng, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/ctypes")
    example = importlib.import_module("ctc_with_ctypes")
    library = example.Library(str(capi.library_path()))
    (z, w), c0, d_y = lstm_inputs(rng), normal(rng, 3, 5), normal(rng, 6, 3, 5)

    def tensors(**arrays):
        return {k: example.tensor(example.FLOAT32, a.shape, a.ravel()) for k, a in arrays.items()}

    inputs = tensors(z=z, w=w, c0=c0) | {"variant": "generic", "training": True, "step": -1}
    outputs = library.call("lstm_forward", inputs)
    gradients = library.gradients("lstm_forward", inputs, outputs, tensors(y=d_y))
    expected = nativeops.lstm_generic(z, w, c0=c0, step=-1).backward(d_y)
    assert gradients.keys() == {"z", "w", "c0"}
    for name, gradient in gradients.items():
        truth = getattr(expected, f"d_{name}").ravel()
        np.testing.assert_allclose(gradient.values[: truth.size], truth, atol=1e-6)


@pytest.fixture(scope="module")
def adapter():
    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.syspath_prepend(ROOT / "examples/jax")
        yield importlib.import_module("nativeops_jax")


def test_jax_training_compiles_once(adapter, capsys):
    assert importlib.import_module("train_with_jax").main() == 0
    assert "compilations: 1" in capsys.readouterr().out


@pytest.mark.parametrize("with_state", [False, True])
def test_jax_lstm2(adapter, rng, with_state):
    inputs = dict(zip("zw", lstm_inputs(rng), strict=True))
    inputs |= {name: normal(rng, 3, 5) for name in ("y0", "c0") if with_state}
    options = {"lengths": [6, 3, 0], "step": -1}
    expected = nativeops.lstm2(**inputs, **options)
    outputs = (expected.y, expected.y_final, expected.c_final)
    incoming = tuple(normal(rng, *output.shape) for output in outputs)

    function = jax.jit(lambda inputs: adapter.lstm2(**inputs, **options))
    np.testing.assert_allclose(function(inputs)[0], expected.y, atol=1e-6)
    values, pull_back = jax.vjp(function, inputs)
    for value, output in zip(values, outputs, strict=True):
        np.testing.assert_allclose(value, output, atol=1e-6)
    (gradients,), truth = pull_back(incoming), expected.backward(*incoming)
    for name in inputs:
        np.testing.assert_allclose(gradients[name], getattr(truth, f"d_{name}"), atol=1e-6)


def test_jax_full_sum_with_changing_automata(adapter, rng):
    scores, targets, lengths, _ = ctc_inputs(rng)
    d_loss, traces = np.float32([1, -2, 0.5]), []

    @jax.jit
    @jax.value_and_grad
    def step(leaves, fsa):
        traces.append(1)
        return adapter.full_sum(leaves[0], fsa, lengths, kind="logits", weights=leaves[1]) @ d_loss

    hmm = nativeops.hmm_fsa(targets, [3, 1, 2], skip=0)
    with_finals = nativeops.Fsa(
        hmm.edges, hmm.weights, hmm.start_end_states, hmm.start_end_states[1]
    )
    for fsa in (nativeops.ctc_fsa(targets, [1, 3, 2]), hmm, with_finals):
        prepared = adapter.prepare(fsa, edges=90, labels=5, states_each=10, edges_each=30)
        weights = normal(rng, 90)
        loss, (d_scores, d_weights) = step((scores, weights), prepared)
        expected = nativeops.full_sum(
            scores,
            fsa,
            lengths,
            kind="logits",
            d_loss=d_loss,
            weights=weights[: fsa.num_edges],
            weight_gradient=True,
        )
        np.testing.assert_allclose(loss, expected.loss @ d_loss, atol=1e-4)
        np.testing.assert_allclose(d_scores, expected.d_scores, atol=1e-6)
        padded = np.pad(expected.d_weights, (0, 90 - fsa.num_edges))
        np.testing.assert_allclose(d_weights, padded, atol=1e-5)
    assert len(traces) == 1


def test_jax_errors_carry_the_librarys_message(adapter, rng):
    z, w = lstm_inputs(rng)
    with pytest.raises(ValueError, match=r"w has shape \(5, 8\)"):  # while tracing
        jax.jit(adapter.lstm2)(z, w[:, :8])
    with pytest.raises((ValueError, RuntimeError), match=r"lengths\[2\]"):  # while running
        jax.block_until_ready(adapter.lstm2(z, w, lengths=[1, 2, 99]))
