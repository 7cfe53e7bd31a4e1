"""What release 1.0 stored must open in every later one. Add fixtures; never rewrite these."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import nativeops

STORED = Path(__file__).parent / "stored/1.0"


def test_pickled_fsa():
    fsa = pickle.loads((STORED / "fsa.pickle").read_bytes())
    assert fsa.edges.tolist() == [[0, 1], [1, 1], [0, 1], [0, 0]]
    # Its one path of three edges costs 0.5 + 2 * 0.25, and 2 to end.
    assert nativeops.full_sum(np.zeros((3, 1, 2)), fsa, kind="cost").loss[0] == pytest.approx(3)


def test_pickled_packed_weights():
    packed = pickle.loads((STORED / "packed.pickle").read_bytes())
    x, row = np.ones((3, 1, 1)), [[0.1, 0.2, 0.3, 0.4]]
    expected = nativeops.lstm2(x, row, w_in=np.negative(row), b=[1, 2, 3, 4], gate_order="ifgo")
    np.testing.assert_allclose(nativeops.lstm2(x, packed).y, expected.y, atol=1e-6)


def test_a_pickle_from_a_later_format_says_so():
    state = nativeops.staircase_fsa([1]).__getstate__() | {"version": 3}
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        nativeops.Fsa.__new__(nativeops.Fsa).__setstate__(state)


def test_recording():
    calls = nativeops.replay(STORED / "recording")
    assert [(call.operation, call.outcome) for call in calls] == [
        ("lstm_forward", "agrees"),
        ("lstm_backward", "agrees"),
        ("full_sum_gradient", "agrees"),
        ("ctc_loss", "fails again"),
    ]


def test_pickled_results_classes_and_functions():
    stored = pickle.loads((STORED / "results.pickle").read_bytes())
    assert len(stored["names"]) == 37
    for name, value in stored["names"].items():
        assert value is getattr(nativeops, name)
    assert stored["loss"].loss[0] == pytest.approx(-np.log(5 / 27))
    z = np.linspace(-1, 1, 12).reshape(3, 1, 4)
    np.testing.assert_allclose(
        stored["lstm"].backward(np.ones((3, 1, 1))).d_w,
        nativeops.lstm2(z, [[0.1, 0.2, 0.3, 0.4]]).backward(np.ones((3, 1, 1))).d_w,
        atol=1e-6,
    )
