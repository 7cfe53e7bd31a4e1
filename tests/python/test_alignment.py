"""ctc_align and align_words, on small cases and on real speech."""

import numpy as np
import pytest

import nativeops
from support import SPEECH_CASES, ctc_inputs, speech_targets


def peaks(*labels, lead=5.0):
    """(T, 5) costs, by which each frame has one label."""
    return lead * (1 - np.eye(5, dtype=np.float32)[list(labels)])


def test_ctc_align_is_viterbi_on_the_ctc_automata(rng):
    scores, targets, lengths, target_lens = ctc_inputs(rng, frames=90, length=20)
    path = nativeops.ctc_align(scores, targets, lengths, kind="logits")
    fsa = nativeops.ctc_fsa(targets, target_lens)
    best = nativeops.viterbi(scores, fsa, lengths, kind="logits")
    np.testing.assert_array_equal(path.labels, best.labels)
    np.testing.assert_allclose(path.cost, best.cost, rtol=1e-6)
    np.testing.assert_allclose(path.frame_costs.sum(0), best.cost, rtol=1e-6)


def test_ragged_targets_gaps_and_a_sequence_without_a_path():
    scores = np.stack([peaks(1, 3, 3, 2), peaks(1, 1, 1, 1)], axis=1)
    gaps = [[False, True, False, False], [True] * 4]
    path = nativeops.ctc_align(scores, [[1, 2], [1, 1, 1]], kind="cost", gaps=gaps, gap_penalty=1)
    assert path.labels.T.tolist() == [[1, 0, 0, 2], [-1] * 4]
    assert path.spans[0].tolist() == [[0, 1], [3, 4], [-1, -1]]
    assert path.frame_costs[path.in_gap].tolist() == [1, 1]
    assert path.cost.tolist() == [2, np.inf]
    assert path.status.tolist() == [nativeops.Status.OK, nativeops.Status.NO_PATH]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gaps": [[1, 1]]}, r"gaps has shape \(1, 2\), expected \(B, L\+1\) = \(1, 3\)"),
        ({"gap_penalty": -1}, "gap_penalty is -1"),
        ({"gap_penalty": "1"}, "gap_penalty must hold real numbers"),
        ({"blank": 2}, r"targets\[0, 1\] is 2, the blank"),
        ({"max_scratch_bytes": 1}, "needs at least"),
    ],
)
def test_bad_arguments_of_ctc_align(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nativeops.ctc_align(peaks(1, 2)[:, None], [[1, 2]], kind="cost", **options)


def test_words_have_frames_and_confidences():
    costs = peaks(0, 1, 1, 2, 4, 0, 3, 0, 3, 0)
    costs[[1, 4, 8], [1, 4, 3]] = np.log(2)  # the separator's frame counts for no word
    first, second = nativeops.align_words(costs, [[1, 2], [3, 3]], kind="cost", separator=4)
    assert (first.start, first.end, second.start, second.end) == (1, 4, 6, 9)
    assert (first.confidence, second.confidence) == pytest.approx((2.5 / 3, 0.75))
    assert nativeops.align_words(costs, [], kind="cost") == []


@pytest.mark.parametrize("separator", [None, 4])
def test_gaps_open_around_words_and_not_inside(separator):
    costs = peaks(3, 1, 2, 3, 4, 3, 2, 3, 1, 3)
    options = {"kind": "cost", "separator": separator, "gaps": True}
    first, second = nativeops.align_words(costs, [[1, 2], [2, 1]], **options)
    assert (first.start, first.end, first.confidence) == (1, 3, 1)
    assert (second.start, second.end) == (6, 9)
    assert second.confidence == pytest.approx(2 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("costs", "words", "options", "message"),
    [
        (peaks(1, 1, 2), [[1, 1], [2]], {"separator": 4}, "3 frames.* at least 5"),
        (peaks(1, 1), [[1], [1]], {}, "at least 3"),
        (peaks(1), [[1], []], {}, r"words\[1\] is \[\]"),
        (peaks(1), [[0]], {}, r"words\[0\].*blank"),
        (peaks(1), [[5]], {}, r"words\[0\].*0\.\.4"),
        (peaks(1), ["one"], {}, r"words\[0\] must hold real numbers"),
        (peaks(1), [[1]], {"separator": 0}, "separator is 0"),
        (peaks(1), [[1]], {"gaps": "False"}, "gaps must be True or False"),
        (peaks(1)[None], [[1]], {}, "scores must have 2 dimensions"),
        (peaks(1, lead=6e6), [[2]], {}, "probability of 0"),
        (peaks(1) * np.nan, [[1]], {}, "NaN"),
    ],
)
def test_bad_arguments_of_align_words(costs, words, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nativeops.align_words(costs, words, kind="cost", **options)


@pytest.mark.parametrize(("kept", "gaps", "cost", "misplaced"), SPEECH_CASES)
def test_real_speech(test_data, kept, gaps, cost, misplaced):
    speech = np.load(test_data / "aligned-digits.npz")
    words, target, open_gaps = speech_targets(speech, kept)
    scores, separator = speech["log_probs"], target[len(words[0])]
    options = {"kind": "log_prob", "gaps": open_gaps[None] * gaps}
    path = nativeops.ctc_align(scores[:, None], [target], **options)
    assert path.cost[0] == pytest.approx(cost, abs=5e-4)
    tight = nativeops.ctc_align(scores[:, None], [target], **options, max_scratch_bytes=2e6)
    np.testing.assert_array_equal(tight.positions, path.positions)

    spans = nativeops.align_words(scores, words, kind="log_prob", separator=separator, gaps=gaps)
    times = 0.02 * np.array([(span.start, span.end) for span in spans])
    beyond = (times - speech["seconds"][kept]) * [-1, 1]
    assert np.count_nonzero(beyond.max(axis=1) > 0.15) == misplaced
