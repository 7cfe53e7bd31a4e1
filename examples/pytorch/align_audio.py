"""Aligns a recording of any length to its text, with a CTC model from Hugging Face.

python align_audio.py talk.wav talk.txt talk.vtt --plot talk.png

Needs transformers, soundfile, soxr, tqdm and matplotlib.
"""

import argparse
import html
import sys
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import nativeops

CHUNK_SECONDS = 20  # the model's time and memory grow with the square of this
CONTEXT_SECONDS = 2  # it also hears so much on each side
CUE_LETTERS = 42
CUE_PAUSE_SECONDS = 1.0
PLOT_SECONDS = 15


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
    from transformers import AutoModelForCTC, AutoProcessor

    with audio.open("rb") as file:
        channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    if len(channels) < own_rate / 10:
        raise ValueError(f"{audio} is shorter than 0.1 seconds")
    processor, model = AutoProcessor.from_pretrained(name), AutoModelForCTC.from_pretrained(name)
    rate, hop = processor.feature_extractor.sampling_rate, model.config.inputs_to_logits_ratio
    samples = soxr.resample(channels.mean(axis=1), own_rate, rate)
    chunk, context = (seconds * rate // hop * hop for seconds in (CHUNK_SECONDS, CONTEXT_SECONDS))
    parts = []
    for start in tqdm(range(0, len(samples), chunk), "listening", unit="chunk"):
        before = min(start, context)
        heard = samples[start - before : start + chunk + context]
        with torch.inference_mode():
            logits = model(**processor(heard, sampling_rate=rate, return_tensors="pt")).logits[0]
        parts.append(logits[before // hop :][: chunk // hop].log_softmax(-1))
    log_probs = torch.cat(parts).numpy()
    return {
        "log_probs": log_probs,
        "vocabulary": processor.tokenizer.convert_ids_to_tokens(range(log_probs.shape[1])),
        "blank": processor.tokenizer.pad_token_id,
        "frame_seconds": hop / rate,
    }


def spell(word: str, labels: dict[str, int], lacking: set[str]) -> list[int]:
    """A word's labels, in the model's case. Punctuation goes, and so do accents that it lacks."""
    spelling = []
    for typed in unicodedata.normalize("NFC", word).replace("\u2019", "'").strip("'"):
        bare = unicodedata.normalize("NFKD", typed)[0]
        forms = (typed, typed.upper(), typed.lower(), bare.upper(), bare.lower())
        known = next((form for form in forms if set(form) <= labels.keys()), "")
        spelling += [labels[letter] for letter in known]
        if not known and (typed in "#%&@" or unicodedata.category(typed)[0] in "LNS"):
            lacking.add(typed)
    return spelling


def align(scored: dict[str, Any], text: str) -> list[Word]:
    """Text that the model cannot spell at all is shown with the word before it."""
    labels = {str(token): label for label, token in enumerate(scored["vocabulary"])}
    separator = labels.pop("|", None)
    lacking: set[str] = set()
    texts, spellings, waiting = [], [], ""
    for word in text.split():
        if spelling := spell(word, labels, lacking):
            texts.append(waiting + word)
            spellings.append(spelling)
            waiting = ""
        elif texts:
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
        goes_on = word.start - cues[-1].end < CUE_PAUSE_SECONDS and cues[-1].text[-1] not in ".?!"
        if goes_on and len(longer.text) <= CUE_LETTERS:
            cues[-1] = longer
        else:
            cues.append(word)
    blocks = (f"{clock(c.start)} --> {clock(c.end)}\n{html.escape(c.text, False)}\n" for c in cues)
    return "\n".join(["WEBVTT\n", *blocks])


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
    if output.suffix not in (".ctm", ".vtt"):
        parser.error(f"{output} must end in .ctm or .vtt")
    for path in filter(None, (output, picture, options.save_scores)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} for {path.name}")
    try:
        text = options.text.read_text(encoding="utf-8-sig")
        scored = dict(np.load(audio)) if audio.suffix == ".npz" else score(audio, options.model)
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
