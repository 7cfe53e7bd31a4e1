"""Trains a hybrid HMM on spoken digits from a lexicon, without alignments, and decodes words.

python hybrid_hmm.py [FOLDER]

Needs tqdm and matplotlib.
"""

import argparse
import random
import sys
from pathlib import Path

import torch
from digit_corpus import BANDS, CorpusError, Recording, load
from spoken_digits import STACK, edit_distance, frames_of, make_strings
from torch import Tensor, nn
from tqdm import tqdm

import nativeops
import nativeops.torch

SPELLINGS = {
    "zero": ["Z IH R OW", "Z IY R OW"],
    "one": ["W AH N", "HH W AH N"],
    "two": ["T UW"],
    "three": ["TH R IY"],
    "four": ["F AO R", "F AO"],
    "five": ["F AY V"],
    "six": ["S IH K S"],
    "seven": ["S EH V AH N", "S EH V N"],
    "eight": ["EY T"],
    "nine": ["N AY N"],
}
WORDS = list(SPELLINGS)
PHONES = ["silence", *sorted({p for entry in SPELLINGS.values() for p in " ".join(entry).split()})]
LEXICON = {
    word: [[PHONES.index(phone) for phone in each.split()] for each in entry]
    for word, entry in SPELLINGS.items()
}
SILENCE = 0
CELLS = 128
BATCH_SIZE = 8
WORD_COST = 5.0  # against inserted words
PRIOR_SCALE = 0.3


class AcousticModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nativeops.torch.LSTM(STACK * BANDS, CELLS, bidirectional=True)
        self.output = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * CELLS, len(PHONES)))

    def forward(self, strings: list[list[Recording]]) -> tuple[Tensor, list[int]]:
        """The logits of the phones (T, B, D), and the lengths."""
        features = [torch.cat([frames_of(each, self.training) for each in s]) for s in strings]
        lengths = [len(each) for each in features]
        hidden, _ = self.lstm(nn.utils.rnn.pad_sequence(features), lengths=lengths)
        return self.output(hidden), lengths


def train(model: AcousticModel, recordings: list[Recording], epochs: int) -> Tensor:
    """Returns the phones' priors, from the last epoch's soft alignments."""
    optimiser = torch.optim.Adam(model.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for epoch in tqdm(range(epochs), "training", unit="epoch"):
        strings, counts = make_strings(recordings, seed=epoch), torch.ones(len(PHONES))
        for first in range(0, len(strings), BATCH_SIZE):
            batch = strings[first : first + BATCH_SIZE]
            transcripts = [[WORDS[each.digit] for each in string] for string in batch]
            fsa = nativeops.lexicon_fsa(transcripts, LEXICON, silence=SILENCE)
            logits, lengths = model(batch)
            loss, _, posteriors = nativeops.torch.full_sum(
                logits, fsa, lengths, kind="logits", zero_infinity=True, posteriors=True
            )
            assert posteriors is not None
            counts += posteriors.sum((0, 1))
            optimiser.zero_grad()
            torch.autograd.backward(loss.mean())
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimiser.step()
        schedule.step()
    return counts / counts.sum()


def word_loop() -> nativeops.Fsa:
    """Any words and silences, written as OpenFst text. Word i has the output label i + 1."""
    lines, last = [f"0 0 {SILENCE + 1} 0", "0"], 0
    for output, word in enumerate(WORDS, 1):
        for phones in LEXICON[word]:
            last += 1
            lines.append(f"0 {last} 0 {output} {WORD_COST}")
            for phone in phones:
                last += 1
                lines += [f"{last - 1} {last} {phone + 1} 0", f"{last} {last} {phone + 1} 0"]
            lines.append(f"{last} 0 0 0")
    return nativeops.parse_fsa("\n".join(lines), epsilons="best")


def decode(model: AcousticModel, priors: Tensor, strings: list[list[Recording]]) -> None:
    with torch.no_grad():
        logits, lengths = model.eval()(strings)
    graph, scores = word_loop(), logits.log_softmax(-1) - PRIOR_SCALE * priors.log()
    best = nativeops.torch.viterbi(scores, graph, lengths, kind="log_prob")
    errors = 0
    for b, string in enumerate(strings):
        heard = [(frame, label - 1) for frame, label in graph.outputs(best.edges[:, b])]
        errors += edit_distance([each.digit for each in string], [digit for _, digit in heard])
        if b < 4:
            print("said: ", *(WORDS[each.digit] for each in string))
            print("heard:", *(f"{WORDS[digit]}@{frame}" for frame, digit in heard))
    print(f"test word error: {errors / sum(map(len, strings)):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="of the Free Spoken Digit Dataset")
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    random.seed(0)
    try:
        train_set, test_set = load(folder)
    except CorpusError as error:
        sys.exit(f"error: {error}")
    if folder is None:
        print("No folder given: training on generated tones, not on speech.")
    model = AcousticModel()
    priors = train(model, train_set, epochs=40)
    decode(model, priors, make_strings(test_set, seed=0))


if __name__ == "__main__":
    main()
