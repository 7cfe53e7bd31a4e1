"""What is converted, what is left in place, and what is refused."""

import mmap
from pathlib import Path

import numpy as np
import pytest

import nativeops as no
from support import ctc_inputs, lstm_inputs, normal, peak_bytes


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "list": lambda a: a.tolist(),
    "float64": lambda a: a.astype(np.float64),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "column-major": np.asfortranarray,
    "every other": lambda a: a.repeat(2, -1)[..., ::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "rows reversed": lambda a: a[::-1].copy()[::-1],
    "unaligned": unaligned,
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_of_array_gives_the_same_result(form, rng):
    arguments = ctc_inputs(rng)
    expected = no.ctc_loss(*arguments, kind="logits").d_scores
    np.testing.assert_array_equal(
        no.ctc_loss(*map(form, arguments), kind="logits").d_scores, expected
    )

    (z, w), mask, d_y = lstm_inputs(rng), rng.integers(0, 2, (6, 3), np.int32), normal(rng, 6, 3, 5)
    expected = no.lstm2(z, w, mask=mask).backward(d_y).d_w
    actual = no.lstm2(form(z), form(w), mask=form(mask)).backward(form(d_y)).d_w
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("one", [True, np.int64(2**32), np.uint8(3), 1e-300, np.float16(-1)])
def test_every_non_zero_is_a_real_frame(one, rng):
    z, w = lstm_inputs(rng)
    mask = (np.arange(6)[:, None] < [6, 2, 0]) * one
    np.testing.assert_array_equal(no.lstm2(z, w, mask=mask).y, no.lstm2(z, w, lengths=[6, 2, 0]).y)


def test_broadcast_inputs(rng):
    z, w = lstm_inputs(rng)
    state, ones = np.broadcast_to(z[0, 0, :5], (3, 5)), np.broadcast_to(np.float32(1), (6, 3, 5))
    w = np.broadcast_to(w[0], w.shape)
    expected = no.lstm2(z, w.copy(), y0=state.copy()).backward(ones.copy()).d_z
    np.testing.assert_array_equal(no.lstm2(z, w, y0=state).backward(ones).d_z, expected)


def test_an_array_that_fits_is_not_copied(rng):
    batch_major = normal(rng, 8, 200, 512)[:, ::2, :400].swapaxes(0, 1)
    targets, w = np.ones((8, 1), np.int32), normal(rng, 1024, 256).T

    def loss(scores):
        return no.ctc_loss(scores, targets, None, None, kind="cost", gradient=False)

    assert peak_bytes(lambda: loss(batch_major)) < batch_major.nbytes / 20
    assert peak_bytes(lambda: loss(batch_major[..., ::-1])) > batch_major.nbytes
    z = normal(rng, 1, 1, 1024)
    assert peak_bytes(lambda: no.lstm2(z, w, training=False)) < w.nbytes / 20


def test_scratch_is_reused_until_released(rng):
    def mapped_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE

    def call():
        no.ctc_loss(*arguments, kind="cost")
        return mapped_bytes()

    arguments, margin = ctc_inputs(rng, frames=4000, batch=4, length=1000), 8 << 20
    first = call()
    assert abs(call() - first) < margin
    no.release_scratch()
    assert mapped_bytes() < first - margin


Z, W, S = np.zeros((4, 2, 12)), np.zeros((3, 12)), np.zeros((4, 2, 6))
EDGE, ENDS = [[0], [1], [0], [0]], [[0], [1]]


def ctc(targets=((1,), (2,)), lengths=None, target_lens=None, **options):
    return no.ctc_loss(S, targets, lengths, target_lens, **{"kind": "cost", **options})


def summed(**options):
    return no.full_sum(S, no.Fsa(EDGE, [0], ENDS), kind="cost", **options)


BAD_VALUES = {
    r"w has shape \(3, 8\)": lambda: no.lstm2(Z, W[:, :8]),
    r"z must have 3 dimensions, got shape \(2, 12\)": lambda: no.lstm2(Z[0], W),
    r"y0 has shape \(3, 3\)": lambda: no.lstm2(Z, W, y0=W[:, :3]),
    r"d_y has shape \(4, 2, 12\)": lambda: no.lstm2(Z, W).backward(Z),
    r"w has shape \(3, 12\), expected \(I\+H, 4H\)": lambda: no.lstm_lowmem(Z, W, W[0]),
    r"w has shape \(2, 12\), expected \(H, 4H\)": lambda: no.lstm2(Z, W[:2]),
    r"c0 .*\(B, H\) = \(2, 3\)": lambda: no.lstm2(Z, no.pack_lstm_weights(W), c0=Z[0]),
    r"y0 .*\(B, H\) = \(2, 3\)": lambda: no.lstm2(Z, no.pack_lstm_weights(W), y0=Z[0]),
    r"c0 has shape \(2, 12\)": lambda: no.lstm2(Z, no.pack_lstm_weights(W, w_in=W.T @ W), c0=Z[0]),
    r"w_proj .*\(H, P\) = \(3, 2\)": lambda: no.lstm2(Z, W[:2], w_proj=W[:2, :3]),
    r"y0 .*\(B, P\) = \(2, 2\)": lambda: no.lstm2(Z, W[:2], w_proj=W[:, :2], y0=Z[0, :, :3]),
    r"expected \(I\+P, 4H\) = \(14, 12\)": lambda: no.lstm_lowmem(Z, W, None, w_proj=W[:, :2]),
    "mask.*lengths|lengths.*mask": lambda: no.lstm2(Z, W, mask=Z[..., 0], lengths=[1, 1]),
    r"lengths\[1\].* 5": lambda: no.lstm2(Z, W, lengths=[1, 5]),
    r"lengths\[0\] = 1.5 is not an integer": lambda: no.lstm2(Z, W, lengths=[1.5, 1]),
    r"lengths\[0\] = nan is not an integer": lambda: no.lstm2(Z, W, lengths=[np.nan, 1]),
    r"lengths\[1\] = 4294967297 does not fit": lambda: no.lstm2(Z, W, lengths=[1, 2**32 + 1]),
    r"lengths\[0\] = 2147483648.0 does not fit": lambda: no.lstm2(Z, W, lengths=[2.0**31, 1]),
    "lengths holds an integer that does not fit": lambda: no.lstm2(Z, W, lengths=[2**70, 1]),
    "start.* 4": lambda: no.lstm2(Z, W, start=4),
    "start is out of range": lambda: no.lstm2(Z, W, start=2**70),
    "step must not be 0": lambda: no.lstm2(Z, W, step=0),
    "gate_order must be one of 'gifo', 'ifgo'": lambda: no.lstm2(Z, W, gate_order="iofg"),
    "b is the bias of w_in": lambda: no.lstm2(Z, W, b=W[0]),
    "w_in has shape": lambda: no.pack_lstm_weights(W, w_in=W.T),
    "kind must be one of": lambda: ctc(kind="probs"),
    r"targets\[1, 0\].* 6": lambda: ctc([[1], [6]]),
    r"target_lens\[1\] = 2, but targets\[1\] has 1": lambda: ctc([[1, 2], [1]], None, [2, 2]),
    "blank is out of range": lambda: ctc(blank=2**31),
    "d_loss has shape": lambda: ctc(d_loss=[1]),
    "weights has shape": lambda: summed(weights=[1, 2]),
    r"weights\[0\].*(?i:nan)": lambda: no.Fsa(EDGE, [np.nan], ENDS),
    r"edges\[1, 0\].* -1": lambda: no.Fsa([[0], [-1], [0], [0]], [0], ENDS),
    "float_idx": lambda: no.fast_baum_welch(S, EDGE, [0], ENDS, np.eye(4, 2)),
    "tdp_scale": lambda: no.fast_baum_welch(S, EDGE, [0], ENDS, None, tdp_scale=np.nan),
    r"seq_lens\[1\] = 5 is outside": lambda: no.fast_baum_welch_staircase(S, [1, 5]),
    "frame_lens has shape": lambda: no.fast_baum_welch_staircase(S, [1, 1], frame_lens=[1]),
    "max_skip.* -1": lambda: no.staircase_fsa([3], max_skip=-1),
    "edges": lambda: no.staircase_fsa([100_000]),
    "n must be a thread count": lambda: no.set_num_threads(-1),
}
BAD_TYPES = {
    "w must be an array, got None": lambda: no.lstm2(Z, None),
    "z must hold real numbers, got dtype complex": lambda: no.lstm2(Z + 0j, W),
    "z must hold real numbers": lambda: no.lstm2("z", W),
    "lengths must hold integers, got dtype bool": lambda: no.lstm2(Z, W, lengths=[True, True]),
    "step must be an integer": lambda: no.lstm2(Z, W, step=1.5),
    "mask cannot be read as an array|mask must hold": lambda: no.lstm2(Z, W, mask=[[1], [1, 1]]),
    "fsa must be a nativeops.Fsa, got list": lambda: no.viterbi(S, EDGE, kind="cost"),
    r"fsas\[0\] must be an Fsa": lambda: no.batch_fsas([EDGE]),
    "max_scratch_bytes must be an integer": lambda: summed(max_scratch_bytes="1G"),
    "loop must hold real numbers": lambda: no.hmm_fsa([[1]], [1], loop="0.5"),
}


@pytest.mark.parametrize("message", BAD_VALUES)
def test_a_bad_value_is_named(message):
    with pytest.raises(ValueError, match=message):
        BAD_VALUES[message]()


@pytest.mark.parametrize("message", BAD_TYPES)
def test_a_bad_type_is_named(message):
    with pytest.raises(TypeError, match=message):
        BAD_TYPES[message]()
