"""Functions that make an Fsa."""

import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nativeops._core import convert
from nativeops._core.library import check, ffi, lib
from nativeops._core.memory import Array
from nativeops._core.structs import StructType
from nativeops._graphs import output_labels
from nativeops._graphs.fsa import LEARNING, Fsa

_STRUCTS = {
    name: StructType(f"nops_{name}_args")
    for name in ("staircase_fsa", "ctc_fsa", "hmm_fsa", "lexicon_fsa", "join_fsas", "read_fsa")
}
_ARRAYS = StructType("nops_fsa_arrays")
_FORMATS = {"openfst": lib.NOPS_FORMAT_OPENFST, "k2": lib.NOPS_FORMAT_K2}
_EPSILONS = {
    "refuse": lib.NOPS_EPSILONS_REFUSE,
    "sum": lib.NOPS_EPSILONS_SUM,
    "best": lib.NOPS_EPSILONS_BEST,
}

Word = TypeVar("Word")


def _build(name: str, tensors: dict[str, Any], options: dict[str, Any]) -> Fsa:
    """Counts, allocates and fills."""
    struct = _STRUCTS[name]
    args = struct.fill(tensors, options)
    counts, output_count = ffi.new("nops_fsa_counts*"), ffi.new("int64_t*")
    if "output_labels" in struct.offsets:
        args.output_count = output_count
    check(getattr(lib, f"nops_{name}_count")(args, counts))
    arrays: dict[str, Array | None] = {
        "edges": np.empty((4, counts.edges), np.int32),
        "weights": np.empty(counts.edges, np.float32),
        "start_end_states": np.empty((2, counts.sequences), np.int32),
        "final_states": np.empty(counts.finals, np.int32) if counts.has_finals else None,
        "final_weights": np.empty(counts.finals, np.float32) if counts.has_finals else None,
    }
    struct.put(args, {f"out.{key}": array for key, array in arrays.items()})
    pairs = np.empty((2, output_count[0]), np.int32) if output_count[0] else None
    struct.put(args, {"output_labels": pairs})
    check(getattr(lib, f"nops_{name}")(args))
    fsa = Fsa._from_builder(arrays)
    return fsa if pairs is None else fsa._label(pairs)


def _cost(name: str, value: float) -> float:
    return convert.real(name, convert.constant(name, value, LEARNING))


def staircase_fsa(
    seq_lens: ArrayLike,
    with_loop: bool = False,
    max_skip: ArrayLike | None = None,
    start_max_skip: ArrayLike | None = None,
    end_max_skip: ArrayLike | None = None,
) -> Fsa:
    """RETURNN's staircase automata: for length L, states 0..L with edges that skip ahead.

    State i reaches r states ahead, where r is the first that applies of `start_max_skip` if
    i = 0, `end_max_skip` if L - i <= `end_max_skip`, `max_skip`, and L. Each skip is one number
    or one per sequence; 0 or None is unset.
    """
    tensors = {"seq_lens": convert.integers("seq_lens", seq_lens, 1)}
    skips = {"max_skip": max_skip, "start_max_skip": start_max_skip, "end_max_skip": end_max_skip}
    for name, skip in skips.items():
        if isinstance(skip, list | tuple):
            skip = [0 if each is None else each for each in skip]
        if skip is not None:
            tensors[name] = np.atleast_1d(convert.integers(name, skip, None))
    return _build("staircase_fsa", tensors, {"with_loop": convert.flag("with_loop", with_loop)})


def ctc_fsa(
    targets: ArrayLike, target_lens: ArrayLike | None, blank: int = 0, label_loop: bool = True
) -> Fsa:
    """CTC automata: one path of weight 0 for each frame labelling that collapses to the target.

    `targets` is (B, L), or a list of rows of any lengths; `target_lens` (B) may be None for whole
    rows. Without `label_loop`, repeated labels are not merged.
    """
    rows, counts = convert.label_rows("targets", targets, "target_lens", target_lens)
    options = {
        "blank": convert.integer("blank", blank),
        "no_label_loop": not convert.flag("label_loop", label_loop),
    }
    return _build("ctc_fsa", {"targets": rows, "target_lens": counts}, options)


def hmm_fsa(
    labels: ArrayLike,
    label_lens: ArrayLike | None,
    loop: float = 0.0,
    forward: float = 0.0,
    skip: float = math.inf,
) -> Fsa:
    """Left-to-right HMMs with states 0..L, where each edge into state k has label k-1 of its row.

    `loop`, `forward` and `skip` are the costs of moving 0, 1 and 2 states. An infinite `skip`
    leaves those edges out. `labels` and `label_lens` are like `ctc_fsa`'s targets.
    """
    rows, counts = convert.label_rows("labels", labels, "label_lens", label_lens)
    costs = {"loop": loop, "forward": forward, "skip": skip}
    options = {name: _cost(name, cost) for name, cost in costs.items()}
    return _build("hmm_fsa", {"labels": rows, "label_lens": counts}, options | {"has_skip": 1})


def _pronunciations(lexicon: Mapping[Word, Any], word: Word, b: int) -> list[list[int]]:
    if word not in lexicon:
        raise ValueError(f"transcripts[{b}] has the word {word!r}, which the lexicon lacks")
    entry = lexicon[word]
    try:
        found = [list(map(operator.index, each)) for each in entry]
    except TypeError:
        found = []
    if not (found and all(each and min(each) >= 0 and max(each) < 2**31 for each in found)):
        raise ValueError(
            f"lexicon[{word!r}] is {entry!r}, expected a list of pronunciations, each a list of "
            "one or more labels from 0 up, such as [[3, 1], [3, 2]]"
        )
    return found


def lexicon_fsa(
    transcripts: Iterable[Iterable[Word]],
    lexicon: Mapping[Word, Sequence[Sequence[int]]],
    *,
    silence: int | None = None,
    silence_cost: float = 0.0,
    loop: float = 0.0,
    forward: float = 0.0,
) -> Fsa:
    """Each transcript's HMM, with the paths of `hmm_fsa` for all the ways to say it.

    A word's first edge has the word's position, from 1, as its output label.

    Args:
        transcripts: a list of words for each sequence.
        lexicon: each word's pronunciations, which are lists of labels.
        silence: a label that may stand before, between and after the words.
        silence_cost: what it costs in each such place.
        loop: the cost of staying on a label.
        forward: the cost of entering one.
    """
    if isinstance(lexicon, str | bytes | os.PathLike):
        raise TypeError(f"lexicon must be a dict from words to pronunciations, got {lexicon!r}")
    # Each word is a slot of alternatives, and so is each place for silence.
    pauses = [] if silence is None else [[[], [convert.integer("silence", silence)]]]
    if silence is not None and not 0 <= silence < 2**31:
        raise ValueError(f"silence is {silence}, expected a label from 0 up")
    if not _cost("silence_cost", silence_cost) > -math.inf:
        raise ValueError(f"silence_cost is {silence_cost}; a cost is finite or +inf")
    known: dict[Word, list[list[int]]] = {}
    slots: list[list[list[int]]] = []
    positions, slot_counts = [], []
    for b, words in enumerate(transcripts):
        if isinstance(words, str | bytes) or not isinstance(words, Iterable):
            raise TypeError(f"transcripts[{b}] must be a list of words, got {words!r}")
        first = len(slots)
        slots += pauses
        positions += [0] * len(pauses)
        for position, word in enumerate(words.tolist() if hasattr(words, "tolist") else words, 1):
            if word not in known:
                known[word] = _pronunciations(lexicon, word, b)
            slots += [known[word], *pauses]
            positions += [position, 0][: 1 + len(pauses)]
        slot_counts.append(len(slots) - first)

    alternatives = list(chain.from_iterable(slots))
    tensors: dict[str, Array] = {
        "slot_counts": np.array(slot_counts, np.int32),
        "alternative_counts": np.fromiter(map(len, slots), np.int32),
        "label_counts": np.fromiter(map(len, alternatives), np.int32),
        "labels": np.fromiter(chain.from_iterable(alternatives), np.int32),
    }
    outputs = np.repeat(np.array(positions, np.int32), tensors["alternative_counts"])
    is_silence = (outputs == 0) & (tensors["label_counts"] > 0)
    tensors["costs"] = convert.floats("silence_cost", np.where(is_silence, silence_cost, 0), 1)
    options = {"loop": _cost("loop", loop), "forward": _cost("forward", forward)}
    return _build("lexicon_fsa", tensors | {"alternative_outputs": outputs}, options)


def parse_fsa(
    text: str | bytes,
    acceptor: bool = False,
    label_offset: int | None = None,
    *,
    format: str = "openfst",
    epsilons: str = "refuse",
) -> Fsa:
    """One automaton from its text.

    Args:
        text: as `fstprint` writes it without symbol tables, or k2's `to_str`.
        acceptor: OpenFst's edge lines have one label, not two.
        label_offset: is taken off the input labels. By default 1 for OpenFst, whose 0 is epsilon,
            and 0 for k2.
        format: "openfst" or "k2".
        epsilons: "refuse" them, or remove them so that the "sum" over paths stays the same, for
            `full_sum`, or the "best" path and its output labels, for `viterbi`.
    """
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"text must be a str or bytes, got {type(text).__name__}")
    if isinstance(text, str) and "\n" not in text and not text.isdigit() and os.path.lexists(text):
        raise ValueError(f"text is the name of a file, {text!r}: for that, use read_fsa")
    offset = 0 if label_offset is None else convert.integer("label_offset", label_offset)
    options = {
        "acceptor": convert.flag("acceptor", acceptor),
        "has_label_offset": label_offset is not None,
        "label_offset": offset,
        "format": _FORMATS[convert.choice("format", format, _FORMATS)],
        "epsilons": _EPSILONS[convert.choice("epsilons", epsilons, _EPSILONS)],
    }
    data = text.encode(errors="replace") if isinstance(text, str) else text
    fsa = _build("read_fsa", {"text": np.frombuffer(data, np.uint8)}, options)
    return fsa._label(output_labels.NONE, summed=True) if epsilons == "sum" else fsa


def read_fsa(
    path: str | os.PathLike[str] | IO[str] | IO[bytes],
    acceptor: bool = False,
    label_offset: int | None = None,
    *,
    format: str = "openfst",
    epsilons: str = "refuse",
) -> Fsa:
    """`parse_fsa` for a file, by its path or already open."""
    if isinstance(path, str) and "\n" in path and not os.path.lexists(path):
        raise FileNotFoundError("path has several lines: for an automaton's text, use parse_fsa")
    name = getattr(path, "name", "the file") if hasattr(path, "read") else path
    try:
        text = path.read() if hasattr(path, "read") else Path(path).read_bytes()
        return parse_fsa(text, acceptor, label_offset, format=format, epsilons=epsilons)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not {error.encoding} text: open it with 'rb'") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def batch_fsas(fsas: Iterable[Fsa]) -> Fsa:
    """Joins batches into one. Edges keep their order, and states are renumbered apart."""
    if not isinstance(fsas, Iterable):
        raise TypeError(f"fsas must be a list of Fsa, got {type(fsas).__name__}")
    held = list(fsas)
    parts = ffi.new("nops_fsa_arrays[]", len(held))
    for index, fsa in enumerate(held):
        if not isinstance(fsa, Fsa):
            raise TypeError(f"fsas[{index}] must be an Fsa, got {type(fsa).__name__}")
        _ARRAYS.put(parts + index, fsa._arrays())
    whole = _build("join_fsas", {}, {"parts": parts, "part_count": len(held)})
    return whole._label(output_labels.joined(held, whole), any(fsa._summed for fsa in held))
