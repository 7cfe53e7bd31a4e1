"""The ctypes example."""

import importlib

import numpy as np

import nativeops
from nativeops import capi
from support import ROOT, lstm_inputs, normal, python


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
