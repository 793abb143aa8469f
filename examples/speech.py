"""Speech recognition with CTC, from a NeMo manifest, batched by seconds of audio.

    python examples/speech.py out

It first writes a tiny corpus of WAV files, in which each letter is a tone.
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
import torch
from torch import nn

import stepfeed as sf
from stepfeed.torch import accumulate

RATE, HOP, LETTERS = 8000, 80, "abcdef"  # a frame is 10 ms
# 8 seconds of padded audio, and 48 letters of padded transcripts.
LAYOUT = sf.Layout(800, extra_limits={"letters": 48}, padded_extras=["letters"])


def letters(utterance):
    return len(utterance["text"])


def recipe_for(manifest, steps):
    source = sf.Source(
        manifest,
        sizes="duration",  # in seconds,
        size_unit=HOP / RATE,  # and from here on in frames
        extra_sizes={"letters": letters},
        targets=letters,  # the loss is a mean over letters, not frames
        where="duration <= 4",
    )
    return sf.Recipe(sources={"tones": source}, tokens_per_step=1500, steps=steps, lr=0.02)


def write_corpus(folder, count=96):
    folder.mkdir(parents=True, exist_ok=True)
    rng, lines = np.random.default_rng(0), []
    for number in range(count):
        text = rng.permutation(len(LETTERS))[: rng.integers(2, 7)]
        pitches = np.repeat(500 * (text + 1), rng.integers(300, 900, len(text)))
        audio = np.sin(2 * np.pi * pitches * np.arange(len(pitches)) / RATE)
        audio += rng.normal(0, 0.05, len(audio))
        path = folder / f"{number}.wav"
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((audio * 16000).astype("<i2").tobytes())
        transcript = "".join(LETTERS[letter] for letter in text)
        line = {"audio_filepath": str(path), "duration": len(audio) / RATE, "text": transcript}
        lines.append(json.dumps(line) + "\n")
    (folder / "manifest.json").write_text("".join(lines))
    return folder / "manifest.json"


def spectrogram(path):
    with wave.open(path) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    frames = np.pad(audio, (0, -len(audio) % HOP)).reshape(-1, HOP)
    return torch.tensor(np.log1p(np.abs(np.fft.rfft(frames))), dtype=torch.float32)


def collate(utterances):
    features = [spectrogram(each["audio_filepath"]) for each in utterances]
    texts = [torch.tensor([LETTERS.index(c) + 1 for c in each["text"]]) for each in utterances]
    return {
        "features": nn.utils.rnn.pad_sequence(features, batch_first=True),
        "frames": torch.tensor([len(each) for each in features]),
        "texts": nn.utils.rnn.pad_sequence(texts, batch_first=True),
        "letters": torch.tensor([len(each) for each in texts]),
    }


def ctc_loss(model, data):
    log_probs = model(data["features"].transpose(1, 2)).permute(2, 0, 1).log_softmax(-1)
    return nn.functional.ctc_loss(
        log_probs, data["texts"], data["frames"], data["letters"], reduction="sum"
    )


def train(manifest, steps=40, layout=LAYOUT):
    """Return the model, and each step's loss for a letter."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(HOP // 2 + 1, 32, 3, padding=1), nn.ReLU(), nn.Conv1d(32, len(LETTERS) + 1, 1)
    )
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    for step in sf.Feed(recipe_for(manifest, steps), layout, collate=collate):
        optimizer.param_groups[0]["lr"] = step.lr
        losses.append(float(accumulate(model, step, ctc_loss)))
        optimizer.step()
        optimizer.zero_grad()
    return model, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    _, losses = train(write_corpus(parser.parse_args().folder))
    print(f"loss for a letter: {losses[0]:.2f} at first, {losses[-1]:.2f} at last")
