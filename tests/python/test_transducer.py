"""The transducers' NumPy functions. The C++ tests hold the kernels to their definitions."""

import mmap

import ml_dtypes
import numpy as np
import pytest

import nativeops
from support import normal


def test_lists_of_targets_and_the_results_fields(rng):
    scores = normal(rng, 2, 6, 3, 5)
    both = nativeops.transducer_loss(scores, [[1, 2], [3]], [6, 4], kind="logits", d_loss=[1, 2])
    alone = nativeops.transducer_loss(scores[1:, :4, :2], [[3]], kind="logits")
    assert both.loss[1] == alone.loss[0]
    np.testing.assert_array_equal(both.d_scores[1, :4, :2], 2 * alone.d_scores[0])
    assert not both.d_scores[1, 4:].any()
    assert not both.d_scores[1, :, 2].any()
    plain = nativeops.transducer_loss(scores, [[1, 2], [3]], [6, 4], kind="logits", gradient=False)
    assert plain.d_scores is None
    np.testing.assert_array_equal(plain.loss, both.loss)


def test_the_tdt_loss_of_nemos_test():
    options = {"blank": 3, "durations": [0, 1, 2], "sigma": 0.05}
    result = nativeops.transducer_loss(np.zeros((1, 3, 2, 7)), [[0]], kind="logits", **options)
    assert result.loss[0] == pytest.approx(4.155739, abs=1e-6)


def test_alignment_finds_the_frames_that_the_scores_favour():
    scores = np.zeros((2, 5, 3, 4))
    scores[..., 0] = 5
    scores[:, 1, 0, 2] = scores[:, 3, 1, 1] = 12
    path = nativeops.transducer_align(scores, [[2, 1], [2, 1]], [5, 1], kind="logits")
    assert path.frames.tolist() == [[1, 3], [0, 0]]
    path = nativeops.transducer_align(scores, [[2, 1]] * 2, [5, 1], kind="logits", monotonic=True)
    assert path.frames.tolist() == [[1, 3], [-1, -1]]
    assert path.status.tolist() == [nativeops.Status.OK, nativeops.Status.NO_PATH]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_scores_give_float32_results(dtype, rng):
    scores = normal(rng, 1, 4, 2, 21).astype(dtype)
    narrow = nativeops.transducer_loss(scores, [[7]], kind="logits")
    wide = nativeops.transducer_loss(scores.astype(np.float32), [[7]], kind="logits")
    assert narrow.d_scores.dtype == np.float32
    np.testing.assert_array_equal(narrow.d_scores, wide.d_scores)


def test_a_sequence_that_lies_past_2_to_the_31_elements(rng):
    pages = mmap.mmap(-1, 2**33 + 4096, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    scores = np.ndarray((2, 3, 2, 5), np.float32, pages, strides=(2**33, 40, 20, 4))
    scores[...] = dense = normal(rng, 2, 3, 2, 5)
    far, near = (nativeops.transducer_loss(x, [[1], [2]], kind="logits") for x in (scores, dense))
    np.testing.assert_array_equal(far.d_scores, near.d_scores)


@pytest.mark.parametrize("with_bias", [False, True])
def test_the_joint_loss_is_that_of_its_logits(with_bias, rng):
    encoder, predictor, weight = normal(rng, 2, 6, 7), normal(rng, 2, 3, 7), normal(rng, 7, 5).T
    bias, rest = normal(rng, 5) if with_bias else None, ([[1, 2], [3]], [6, 4])
    options = {"blank": 4, "monotonic": True, "delay_penalty": 0.1, "d_loss": [1, -2]}
    joint = nativeops.joint_transducer_loss(
        encoder, predictor, weight, bias, *rest, activation="relu", **options
    )
    hidden = np.maximum(encoder[:, :, None] + predictor[:, None], 0)
    logits = hidden @ weight.T + (bias if with_bias else 0)
    whole = nativeops.transducer_loss(logits, *rest, kind="logits", **options)
    np.testing.assert_allclose(joint.loss, whole.loss, rtol=1e-6)
    d_weight = np.einsum("btud,btuj->dj", whole.d_scores, hidden)
    np.testing.assert_allclose(joint.d_weight, d_weight, atol=2e-5)
    assert (joint.d_bias is not None) == with_bias


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"targets": [[1, 2, 1]]}, ValueError, r"scores .* L\+1.* L = 3"),
        ({"scores": np.zeros((4, 1, 5))}, ValueError, "scores must have 4 dimensions"),
        ({"targets": [[5]]}, ValueError, r"targets\[0, 0\] is 5"),
        ({"lengths": [9]}, ValueError, r"lengths\[0\] is 9"),
        ({"durations": [0.5, 1]}, ValueError, r"durations\[0\]"),
        ({"durations": []}, ValueError, "durations is empty"),
        ({"durations": 3}, ValueError, "durations must have 1 dimension"),
        ({"sigma": 0.05}, ValueError, "sigma .* needs durations"),
        ({"monotonic": "False"}, TypeError, "monotonic"),
        ({"delay_penalty": "0.1"}, TypeError, "delay_penalty"),
        ({"max_scratch_bytes": 10}, ValueError, "max_scratch_bytes .* at least"),
    ],
)
def test_a_bad_argument_is_named(change, error, words):
    given = {"scores": np.zeros((1, 4, 2, 5)), "targets": [[1]], "kind": "logits"} | change
    for function in (nativeops.transducer_loss, nativeops.transducer_align):
        with pytest.raises(error, match=words):
            function(**given)


def test_a_negative_blank_counts_from_the_labels(rng):
    rows, scores, targets = normal(rng, 1, 4, 3, 6), normal(rng, 5, 1, 4), [[1, 2]]
    joiner = rows[:, :, 0], rows[:, 0], normal(rng, 4, 6), None
    for call in (
        lambda **o: (
            nativeops.transducer_loss(rows, targets, kind="cost", durations=[0, 1], **o).loss
        ),
        lambda **o: nativeops.transducer_align(rows[..., :4], targets, kind="cost", **o).cost,
        lambda **o: nativeops.joint_transducer_loss(*joiner, targets, **o).loss,
        lambda **o: nativeops.ctc_loss(scores, targets, None, None, kind="cost", **o).loss,
        lambda **o: nativeops.ctc_align(scores, targets, kind="cost", **o).labels.tolist(),
        lambda **o: nativeops.align_words(scores[:, 0], targets, kind="cost", **o),
    ):
        assert call(blank=-1) == call(blank=3) != call(blank=-4) == call(blank=0)
        with pytest.raises(ValueError, match="blank is -5"):
            call(blank=-5)
