"""Forced alignment of words."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core import convert
from nativeops._core.memory import Array
from nativeops._core.status import Status
from nativeops._numpy.adapter import NUMPY


@dataclass(frozen=True, slots=True)
class WordSpan:
    """Where a word was said.

    Attributes:
        start: its first frame.
        end: one past its last.
        confidence: the mean probability of its labels over their frames.
    """

    start: int
    end: int
    confidence: float


def _spellings(words: Iterable[ArrayLike], labels: int, blank: int) -> list[Array]:
    spellings = [convert.integers(f"words[{i}]", word, 1) for i, word in enumerate(words)]
    for i, word in enumerate(map(np.ndarray.tolist, spellings)):
        if not word or blank in word or min(word) < 0 or max(word) >= labels:
            raise ValueError(
                f"words[{i}] is {word}, but a word is one or more labels of 0..{labels - 1}, "
                f"without the blank, {blank}"
            )
    return spellings


def align_words(
    scores: ArrayLike,
    words: Iterable[ArrayLike],
    *,
    kind: str,
    blank: int = 0,
    separator: int | None = None,
    gaps: bool = False,
    gap_penalty: float = 0.5,
    max_scratch_bytes: int | None = None,
) -> list[WordSpan]:
    """Each word's frames in one recording, by `ctc_align`.

    Args:
        scores: (T, D).
        words: a list of labels for each word.
        separator: the label that the model puts between words, if it has one.
        gaps: lets speech that `words` lacks pass on both sides of every word.
    """
    scores, blank = convert.numbers("scores", scores, 2), convert.integer("blank", blank)
    frames, labels = scores.shape
    blank += labels if -labels <= blank < 0 else 0
    spellings = _spellings(words, labels, blank)
    between = [] if separator is None else [convert.integer("separator", separator)]
    if blank in between or not all(0 <= label < labels for label in between):
        raise ValueError(f"separator is {separator}, expected a label of 0..{labels - 1} but blank")
    sizes = np.array([len(word) for word in spellings], np.int64)
    ends = np.cumsum(sizes + len(between)) - len(between)
    starts = ends - sizes
    target = np.full(ends.max(initial=0), sum(between), np.int32)
    for start, word in zip(starts.tolist(), spellings, strict=True):
        target[start : start + len(word)] = word

    needed = len(target) + np.count_nonzero(target[1:] == target[:-1])
    if frames < needed:
        raise ValueError(
            f"scores has {frames} frames, but the words need at least {needed}: one for each of "
            f"their {len(target)} labels, and one between two that are the same"
        )
    open_gaps = np.zeros((1, len(target) + 1), np.uint8)
    open_gaps[0, starts] = open_gaps[0, ends] = convert.flag("gaps", gaps)
    path = NUMPY.ctc_align(
        scores[:, None],
        target[None],
        kind=kind,
        blank=blank,
        gaps=open_gaps,
        gap_penalty=gap_penalty,
        max_scratch_bytes=max_scratch_bytes,
    )
    if path.status[0] == Status.NO_PATH:
        raise ValueError("scores gives every alignment of the words a probability of 0")
    if path.status[0] != Status.OK:
        raise ValueError("scores holds a NaN or a stray infinity: nativeops.checked() names it")

    positions, costs = path.positions[:, 0], path.frame_costs[:, 0].astype(np.float64)
    said = positions >= 0
    word_of = np.searchsorted(ends, positions[said], side="right")
    in_word = positions[said] >= starts[word_of]
    word_of, probabilities = word_of[in_word], np.exp(-costs[said][in_word])
    confidences = np.bincount(word_of, probabilities) / np.bincount(word_of)
    columns = (path.spans[0, starts, 0], path.spans[0, ends - 1, 1], confidences)
    return list(map(WordSpan, *(column.tolist() for column in columns)))
