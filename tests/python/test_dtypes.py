"""16-bit scores, and arrays of other libraries."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import nativeops
from support import ctc_inputs, lstm_inputs, normal, peak_bytes

every_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def all_results(scores, targets, lengths, target_lens):
    fsa = nativeops.ctc_fsa(targets, target_lens)
    ctc = nativeops.ctc_loss(scores, targets, lengths, target_lens, kind="logits", posteriors=True)
    summed = nativeops.full_sum(scores, fsa, lengths, kind="cost", weight_gradient=True)
    path = nativeops.viterbi(scores, fsa, lengths, kind="log_prob")
    soft = nativeops.fast_baum_welch(scores, fsa.edges, fsa.weights, fsa.start_end_states, None)
    stairs = nativeops.fast_baum_welch_staircase(scores, [3, 2, 4])
    losses = (ctc.loss, ctc.d_scores, ctc.posteriors, summed.d_scores, summed.d_weights)
    return *losses, path.cost, path.labels, *soft, *stairs


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other)
        assert one.dtype == other.dtype


@every_dtype
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_16_bit_scores_give_the_results_of_their_widened_values(dtype, layout, rng):
    scores, *rest = ctc_inputs(rng)
    narrow = layout(scores.astype(dtype))
    assert_same(all_results(narrow, *rest), all_results(narrow.astype(np.float32), *rest))


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def in_torch(array):
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


SOURCES = {
    "torch": in_torch,
    "jax": jnp.asarray,
    "torch's dlpack": lambda array: OnlyDlpack(in_torch(array)),
    "jax's dlpack": lambda array: OnlyDlpack(jnp.asarray(array)),
}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


@every_source
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_arrays_of_other_libraries(source, dtype, rng):
    scores, *rest = ctc_inputs(rng)
    arguments = [scores.astype(dtype), *(np.int32(each) for each in rest)]
    assert_same(all_results(*map(source, arguments)), all_results(*arguments))
    z, w = (each.astype(dtype) for each in lstm_inputs(rng))
    assert_same([nativeops.lstm2(source(z), source(w)).y], [nativeops.lstm2(z, w).y])


@every_source
@every_dtype
def test_16_bit_scores_are_read_in_place(source, dtype, rng):
    scores = normal(rng, 100, 4, 500).astype(dtype)
    given, options = source(scores), {"kind": "logits", "gradient": False}
    peak = peak_bytes(lambda: nativeops.ctc_loss(given, [[1]] * 4, None, None, **options))
    assert peak < scores.nbytes / 10


def test_an_export_that_fails_is_named(rng):
    tracked = OnlyDlpack(torch.ones(6, 3, 20, requires_grad=True))
    with pytest.raises(TypeError, match=r"z cannot be read as an array.*detach"):
        nativeops.lstm2(tracked, lstm_inputs(rng)[1])


@every_dtype
def test_16_bit_calls_are_checked_recorded_and_replayed(dtype, rng, tmp_path):
    scores, *rest = ctc_inputs(rng)
    scores = scores.astype(dtype)
    with nativeops.record(tmp_path):
        nativeops.ctc_loss(scores, *rest, kind="logits")
        scores[1, 0, 2] = np.nan
        with nativeops.checked(), pytest.raises(ValueError, match=r"scores\[1, 0, 2\]"):
            nativeops.ctc_loss(scores, *rest, kind="logits")
    assert nativeops.load_dump(tmp_path / "call-000001/scores.dump").dtype == dtype
    assert [call.outcome for call in nativeops.replay(tmp_path)] == ["agrees", "fails again"]
