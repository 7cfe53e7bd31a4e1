"""Aligns a recording of any length to its text, with a CTC model from Hugging Face.

python align_audio.py talk.wav talk.txt talk.vtt --plot talk.png

Needs transformers, soundfile, soxr, tqdm and matplotlib.
"""

import argparse
import html
import re
import sys
import unicodedata
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import nativeops

CHUNK_SECONDS = 20  # the model's time and memory grow with the square of this
CONTEXT_SECONDS = 2  # it also hears so much on each side
PROBE_SAMPLES = 40960  # a multiple of any usual frame step
CUE_LETTERS = 42
CUE_SECONDS = 1.0  # a shorter subtitle stays on into the pause after it
CUE_PAUSE_SECONDS = 1.0
PLOT_SECONDS = 15
SENTENCE_ENDS = (".", "?", "!")
# White space, or the place after a dash, a slash or an ellipsis where a word goes straight on.
WORD_BREAK = re.compile(r"\s+|(?:(?<=[\u2013\u2014\u2026/])|(?<=\.\.|--))(?=\w)")
QUOTATION_MARK = re.compile(r"(?<!\w)'|'(?!\w)")


class Word(NamedTuple):
    text: str
    start: float
    end: float
    confidence: float


def score(audio: Path, name: str) -> dict[str, Any]:
    """The model's log-probabilities (T, D), and what their frames and labels mean."""
    import soundfile
    import soxr
    import torch
    from tqdm import tqdm
    from transformers import AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

    channels, own_rate = soundfile.read(audio, dtype="float32", always_2d=True)
    if len(channels) < own_rate / 10:
        raise ValueError(f"{audio} is shorter than 0.1 seconds")
    if not np.isfinite(channels).all():
        raise ValueError(f"{audio} has samples that are NaN or infinite")
    features = AutoFeatureExtractor.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCTC.from_pretrained(name, dtype=torch.float32)
    rate = features.sampling_rate

    @torch.inference_mode()
    def listen(samples: np.ndarray) -> torch.Tensor:
        inputs = features(samples, sampling_rate=rate, return_tensors="pt")
        return torch.log_softmax(model(**inputs).logits[0], -1)

    # The samples per frame are measured: a model's configuration leaves out its adapter's stride.
    once, twice = (len(listen(np.zeros(n * PROBE_SAMPLES, np.float32))) for n in (1, 2))
    hop = PROBE_SAMPLES // (twice - once)
    samples = soxr.resample(channels.mean(axis=1), own_rate, rate)
    chunk, context = (seconds * rate // hop * hop for seconds in (CHUNK_SECONDS, CONTEXT_SECONDS))
    parts = []
    for start in tqdm(range(0, len(samples), chunk), "listening", unit="chunk"):
        before = min(start, context)
        heard = listen(samples[start - before : start + chunk + context])
        parts.append(heard[before // hop :][: chunk // hop])
    log_probs = torch.cat(parts).numpy()
    return {
        "log_probs": log_probs,
        "vocabulary": tokenizer.convert_ids_to_tokens(range(log_probs.shape[1])),
        "blank": tokenizer.pad_token_id,
        "frame_seconds": hop / rate,
    }


def load_scores(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
            return {name: saved[name] for name in {"log_probs", "vocabulary", *saved}}
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not what --save-scores writes: {error}") from None


def spell(word: str, labels: dict[str, int], lacking: set[str]) -> list[int]:
    """A word's labels, in the model's case. Punctuation goes, and so do accents that it lacks."""
    spelling = []
    for typed in QUOTATION_MARK.sub("", unicodedata.normalize("NFC", word).replace("\u2019", "'")):
        bare = unicodedata.normalize("NFKD", typed)[0]
        forms = (typed, typed.upper(), typed.lower(), bare.upper(), bare.lower())
        known = next((form for form in forms if set(form) <= labels.keys()), "")
        spelling += [labels[letter] for letter in known]
        if not known and (typed in "#%&@" or unicodedata.category(typed)[0] in "LNS"):
            lacking.add(typed)
    return spelling


def align(scored: dict[str, Any], text: str) -> list[Word]:
    """Text that the model cannot spell at all is shown with a neighbour in its sentence."""
    labels = {str(token): label for label, token in enumerate(scored["vocabulary"])}
    separator = labels.pop("|", None)
    lacking: set[str] = set()
    texts, spellings, waiting = [], [], ""
    for word in WORD_BREAK.split(text.strip()):
        if spelling := spell(word, labels, lacking):
            texts.append(waiting + word)
            spellings.append(spelling)
            waiting = ""
        elif texts and not texts[-1].endswith(SENTENCE_ENDS):
            texts[-1] += f" {word}"
        else:
            waiting += f"{word} "
    if lacking:
        print(
            f"warning: the model has no label for {' '.join(sorted(lacking))}. These are not "
            "aligned: write them out as they are spoken",
            file=sys.stderr,
        )
    if not texts:
        raise ValueError("the text has no word that the model can spell")
    texts[-1] = f"{texts[-1]} {waiting}".rstrip()
    blank, seconds = int(scored.get("blank", 0)), float(scored.get("frame_seconds", 0.02))
    spans = nativeops.align_words(
        scored["log_probs"], spellings, kind="log_prob", blank=blank, separator=separator, gaps=True
    )
    return [
        Word(each, span.start * seconds, span.end * seconds, span.confidence)
        for each, span in zip(texts, spans, strict=True)
    ]


def as_ctm(words: list[Word], recording: str) -> str:
    rows = (
        ["_".join(recording.split()), "1", f"{start:.2f}", f"{end - start:.2f}",
         text.replace(" ", "_"), f"{confidence:.2f}"]
        for text, start, end, confidence in words
    )  # fmt: skip
    return "".join(" ".join(row) + "\n" for row in rows)


def as_webvtt(words: list[Word]) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"

    cues = words[:1]
    for word in words[1:]:
        longer = cues[-1]._replace(text=f"{cues[-1].text} {word.text}", end=word.end)
        paused = word.start - cues[-1].end >= CUE_PAUSE_SECONDS
        if paused or cues[-1].text.endswith(SENTENCE_ENDS) or len(longer.text) > CUE_LETTERS:
            cues.append(word)
        else:
            cues[-1] = longer
    blocks = ["WEBVTT\n"]
    for cue, following in zip(cues, [*(cue.start for cue in cues[1:]), np.inf], strict=True):
        end = max(cue.end, min(cue.start + CUE_SECONDS, following))
        blocks.append(f"{clock(cue.start)} --> {clock(end)}\n{html.escape(cue.text, False)}\n")
    return "\n".join(blocks)


def plot(path: Path, words: list[Word]) -> None:
    """The first words on a time line, above every word's confidence."""
    figure = Figure(figsize=(12, 5), layout="constrained")
    above, below = figure.subplots(2)
    for text, start, end, confidence in words:
        if start < words[0].start + PLOT_SECONDS:
            above.bar(start, confidence, end - start, align="edge", color="#9ecae1")
            above.text((start + end) / 2, 0.04, text, rotation=90, ha="center", parse_math=False)
    below.plot([word.start for word in words], [word.confidence for word in words], ".")
    for axes, title in ((above, "the first words"), (below, "all words")):
        axes.set(title=title, xlabel="seconds", ylabel="confidence", ylim=(0, 1.05))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", type=Path, help="WAV, FLAC, Ogg or MP3; or saved scores, .npz")
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("output", type=Path, help=".ctm for word times, or .vtt for subtitles")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="a name or a folder")
    parser.add_argument("--plot", type=Path, help="by default the output's name with .png")
    parser.add_argument("--save-scores", type=Path, help="an .npz, to align other texts quickly")
    options = parser.parse_args()
    audio, output = options.audio, options.output
    picture = options.plot or output.with_suffix(".png")
    if not audio.is_file():
        parser.error(f"there is no file {audio}")
    if options.model.startswith((".", "/")) and not Path(options.model).is_dir():
        parser.error(f"there is no folder {options.model} with a model")
    for path, suffixes in (
        (output, (".ctm", ".vtt")),
        (picture, (".png", ".pdf", ".svg")),
        (options.save_scores, (".npz",)),
    ):
        if path and path.suffix not in suffixes:
            parser.error(f"{path} must end in {' or '.join(suffixes)}")
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} for {path.name}")
    try:
        text = options.text.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise ValueError(f"{options.text} is empty")
        scored = load_scores(audio) if audio.suffix == ".npz" else score(audio, options.model)
        if options.save_scores:
            np.savez(options.save_scores, **scored)
        words = align(scored, text)
        lines = as_ctm(words, audio.stem) if output.suffix == ".ctm" else as_webvtt(words)
        output.write_text(lines, encoding="utf-8")
        plot(picture, words)
    except UnicodeDecodeError as error:
        sys.exit(f"error: {options.text} is not UTF-8 ({error.reason}): save it as that")
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    print(f"{len(words)} words are in {output}, and plotted in {picture}")


if __name__ == "__main__":
    main()
