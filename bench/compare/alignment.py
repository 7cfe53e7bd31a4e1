"""Forced alignment against torchaudio and `viterbi`, and the lexicon builder against its loss."""

import importlib.util
import random
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

import nativeops
import nativeops.torch
from nativeops._core.place import HOST

from .automata import data_file
from .measure import OURS, Contender, Pairing, Results, Workload


def _alignment(log_probs: Tensor, target: Tensor, gaps: Tensor | None, peer: str) -> Workload:
    """One recording, (T, D)."""
    scores, labels = log_probs[:, None], target[None]

    def results(path: Tensor) -> Results:
        runs = path.flatten().unique_consecutive()
        cost = -log_probs.gather(1, path.reshape(-1, 1).long()).double().sum()
        return {"spelling": runs[runs != 0], "cost": cost}

    def ours(open_gaps: Tensor | None = None) -> Any:
        return nativeops.torch.ctc_align(scores, labels, kind="log_prob", gaps=open_gaps).labels

    def viterbi() -> Any:
        fsa = nativeops.ctc_fsa(labels, None)
        return nativeops.torch.viterbi(scores, fsa, kind="log_prob").labels

    def torchaudio() -> Any:
        functional = importlib.import_module("torchaudio.functional")
        return functional.forced_align(log_probs[None], labels)[0]

    peers: dict[str, Callable[[], Any]] = {"viterbi": viterbi, "torchaudio": torchaudio}
    contenders = {OURS: Contender(ours, results), peer: Contender(peers[peer], results)}
    pairings = [Pairing((peer,))]
    if gaps is not None:
        contenders["gaps"] = Contender(
            lambda: ours(gaps[None]), lambda path: {"spelling": results(path)["spelling"]}
        )
        pairings.append(Pairing(pairings[0].peers, "gaps"))
    return Workload(
        f"T={len(log_probs)} D={log_probs.shape[1]} L={len(target)}",
        contenders,
        tuple(pairings),
        {"spelling": 0, "cost": 1e-4},
        lambda: results(viterbi()),
        lambda own, best: float(own["cost"] - best["cost"]) if "cost" in own else None,
        lambda: None,
    )


def speech(repeats: int, peer: str) -> Workload:
    """Five minutes of spoken digits, repeated. `gaps` opens one on both sides of every word."""
    stored = np.load(data_file("aligned-digits.npz"))
    labels = stored["vocabulary"].tolist()
    target = torch.tensor(
        [labels.index(each) for each in "|".join(list(stored["words"]) * repeats)]
    )
    between = target == labels.index("|")
    gaps = torch.cat([between, torch.tensor([True])]) | torch.cat([torch.tensor([True]), between])
    if peer == "torchaudio" and not importlib.util.find_spec("torchaudio"):
        print(
            "torchaudio is left out: it needs PyPI's PyTorch, as NATIVEOPS_PYTHON", file=sys.stderr
        )
        peer = "viterbi"
    log_probs = torch.from_numpy(stored["log_probs"]).float().repeat(repeats, 1)
    return _alignment(log_probs, target, gaps, peer)


def noise(frames: int, labels: int, length: int) -> Workload:
    """Standard normal logits, on which no bound prunes anything."""
    log_probs, gaps = torch.randn(frames, labels).log_softmax(-1), torch.arange(length + 1) % 3 == 0
    return _alignment(log_probs, torch.randint(1, labels, (length,)), gaps, "viterbi")


def lexicon(frames: int, sequences: int, labels: int, words: int) -> Workload:
    """Building and preparing a batch's HMMs, beside their loss and gradient."""
    pick = random.Random(0)

    def pronunciation() -> list[int]:
        return [pick.randrange(1, labels) for _ in range(pick.randint(2, 7))]

    entries = {
        f"w{i}": [pronunciation() for _ in range(pick.choice((1, 1, 2, 3)))] for i in range(20000)
    }
    transcripts = [pick.choices(list(entries), k=words) for _ in range(sequences)]
    logits = torch.randn(frames, sequences, labels).numpy()

    def build() -> nativeops.Fsa:
        fsa = nativeops.lexicon_fsa(transcripts, entries, silence=0, loop=0.5, forward=0.9)
        fsa._prepared_for(HOST)  # what its first use would do
        return fsa

    def loss(fsa: nativeops.Fsa) -> Any:
        return nativeops.full_sum(logits, fsa, kind="logits").loss

    built = cache(build)
    return Workload(
        f"T={frames} B={sequences} D={labels}, {words} words",
        {
            OURS: Contender(build, lambda fsa: {"loss": torch.from_numpy(loss(fsa))}),
            "its loss": Contender(
                lambda: loss(built()), lambda own: {"loss": torch.from_numpy(own)}
            ),
        },
        (Pairing(("its loss",)),),
        {"loss": 0},
        dict,
        lambda *_: None,
        lambda: None,
    )
