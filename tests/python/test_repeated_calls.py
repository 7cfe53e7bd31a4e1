"""A call keeps nothing of the calls before it: not their layouts, options, settings or arrays."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nativeops
from support import ctc_inputs, lstm_inputs, normal, python


def outputs(result):
    return result.y, result.y_final, result.c_final


def infer(*arguments, **options):
    return outputs(nativeops.lstm2(*arguments, **options, training=False))


def trained(rng):
    result = nativeops.lstm2(*lstm_inputs(rng), lengths=np.int32([6, 2, 0]))
    gradients = result.backward(normal(rng, 6, 3, 5))
    return *outputs(result), gradients.d_z, gradients.d_w


def searched(rng):
    scores, targets, lengths, _ = ctc_inputs(rng)
    result = nativeops.viterbi(scores, nativeops.hmm_fsa(targets, None), lengths, kind="cost")
    return result.labels, result.cost


CALLS = {
    "lstm2": lambda rng: infer(*lstm_inputs(rng), c0=normal(rng, 3, 5), step=-2),
    "packed": lambda rng: infer(
        normal(rng, 2, 1, 20), nativeops.pack_lstm_weights(lstm_inputs(rng)[1], precision="int8")
    ),
    "lowmem": lambda rng: outputs(
        nativeops.lstm_lowmem(normal(rng, 4, 2, 3), normal(rng, 20, 8).T, None, training=False)
    ),
    "backwards in memory": lambda rng: infer(normal(rng, 6, 3, 20)[::-1], normal(rng, 5, 20)),
    "converted": lambda rng: infer(*lstm_inputs(rng), lengths=rng.integers(0, 7, 3)),
    "training": trained,
    "ctc": lambda rng: nativeops.ctc_loss(*ctc_inputs(rng), kind="logits").d_scores,
    "new automata": searched,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_order_of_calls_changes_no_bit(call):
    expected = [call(np.random.default_rng(seed)) for seed in range(6)]
    actual = [call(np.random.default_rng(seed)) for seed in reversed(range(6))]
    np.testing.assert_equal(actual[::-1], expected)


def test_any_layout_gives_the_bits_of_a_dense_copy(rng):
    (z, w), h = lstm_inputs(rng, 5, 5, 5), normal(rng, 5, 5)
    shifted = np.empty(h.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(h.shape)
    shifted[...] = h
    cases = [
        *({"y0": each} for each in (h, h.T, h[::-1], h.view(np.int32) % 2, shifted, h.tolist())),
        *({"y0": h} | more for more in ({"step": -1}, {"start": 1}, {"gate_order": "ifgo"})),
        *({"c0": h}, {"mask": h > 0}, {"y0": h, "c0": h}, {"y0": h, "c0": -h}),
    ]

    def dense(value):
        return np.array(value, np.float32, order="C") if np.ndim(value) else value

    expected = [infer(z, w, **{name: dense(v) for name, v in case.items()}) for case in cases]
    for case, results in zip(cases, expected, strict=True):
        for _ in range(4):
            np.testing.assert_equal(infer(z, w, **case), results)


def test_bad_input_has_its_error_after_good_calls(rng):
    z, w = lstm_inputs(rng)
    good = {"lengths": np.int32([6, 2, 0]), "start": 1, "w": nativeops.pack_lstm_weights(w)}
    for bad, message in [
        ({"lengths": np.int32([7, 2, 0])}, r"lengths\[0\] is 7"),
        ({"lengths": np.int32([6, 2])}, "lengths has shape"),
        ({"start": 1.0}, "start must be an integer"),
        ({"start": [1]}, "start must be an integer"),
        ({"w": nativeops.pack_lstm_weights(w[:4, :16])}, "packed has H = 4"),
    ]:
        for _ in range(4):
            infer(z, **good)
        with pytest.raises((ValueError, TypeError), match=message):
            infer(z, **good | bad)


def test_the_checked_mode_and_a_recording_see_repeated_calls(rng, tmp_path):
    z, w = lstm_inputs(rng)
    for _ in range(4):
        infer(z * np.nan, w)
    with nativeops.checked(), pytest.raises(nativeops.NotFiniteError):
        infer(z * np.nan, w)
    with nativeops.record(tmp_path) as recording:
        for _ in range(4):
            infer(z, w)
    assert recording.calls == 4


def test_a_call_has_the_thread_count_of_its_time(rng, tmp_path):
    z, w = lstm_inputs(rng)
    try:
        with nativeops.record(tmp_path):
            for count in (1, 3, 2):
                nativeops.set_num_threads(count)
                infer(z, w)
    finally:
        nativeops.set_num_threads(0)
    manifests = sorted(tmp_path.glob("*/manifest.json"))
    assert [json.loads(path.read_text())["threads"] for path in manifests] == [1, 3, 2]


def test_no_array_is_held(rng):
    z, w = lstm_inputs(rng, frames=20)
    memory = bytearray(w.tobytes())
    for frames in np.repeat(range(1, 21), 3):
        infer(z[:frames], np.frombuffer(memory, np.float32).reshape(w.shape))
    memory.clear()  # an error while an array still views it
    assert not memory


def test_threads_stream_at_once(rng):
    packed = nativeops.pack_lstm_weights(lstm_inputs(rng)[1])
    inputs, barrier = normal(rng, 4, 200, 1, 1, 20), threading.Barrier(4)

    def stream(frames, wait=barrier.wait):
        wait()
        h = c = None
        for frame in frames:
            _, h, c = infer(frame, packed, y0=h, c0=c)
        return h

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(stream, inputs))
    np.testing.assert_equal(actual, [stream(frames, lambda: None) for frames in inputs])


FORKED = """
import os
import numpy as np
import nativeops

nativeops.set_num_threads(2)
z, w = np.ones((20, 16, 256), "f"), np.full((64, 256), 0.01, "f")
before = [nativeops.lstm2(z, w, training=False).y for _ in range(4)]
if not (child := os.fork()):
    after = [nativeops.lstm2(z, w, training=False).y for _ in range(4)]
    os._exit(not np.allclose(before, after, atol=1e-6))
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_goes_on():
    python("-c", FORKED)
