"""Train a small captioner on an Energon folder, with text and image patches both budgeted.

python examples/captioner.py shapes

It first writes that folder, laid out as `energon prepare` leaves one. One image in it is corrupt.
"""

import argparse
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import stepfeed as sf
from stepfeed.torch import accumulate, evaluate

PATCH = 8  # pixels a side
COLOURS = ["red", "green", "blue", "yellow"]
LAYOUT = sf.Layout(max_tokens=128, packed=True, extra_limits={"patches": 64})
SPLITS = "split_parts:\n  train:\n  - shard-{0..2}.tar\n  val:\n  - shard-3.tar\nexclude: []\n"
DATASET = """\
sample_type: {__module__: megatron.energon, __class__: CaptioningSample}
field_map: {image: jpg, caption: txt}
"""


def files_of(number):
    rows, columns = np.random.default_rng(number).integers(1, 7, 2).tolist()
    colour, jpeg = COLOURS[number % len(COLOURS)], io.BytesIO()
    Image.new("RGB", (columns * PATCH, rows * PATCH), colour).save(jpeg, "JPEG")
    return {
        "jpg": jpeg.getvalue()[: 100 if number == 5 else None],
        "json": json.dumps({"patches": rows * columns}).encode(),
        "txt": f"{colour} {'square' if rows == columns else 'box'}".encode(),
    }


def write_folder(folder):
    (meta := folder / ".nv-meta").mkdir(parents=True)
    counts = {f"shard-{number}.tar": 32 for number in range(4)}
    for first, name in zip(range(0, 128, 32), counts, strict=True):
        with tarfile.open(folder / name, "w") as shard:
            places = [0]
            for number in range(first, first + 32):
                for extension, content in files_of(number).items():
                    entry = tarfile.TarInfo(f"{number:04}.{extension}")
                    entry.size = len(content)
                    shard.addfile(entry, io.BytesIO(content))
                places.append(shard.offset)
        np.array(places, "<u8").tofile(folder / f"{name}.idx")
    (meta / ".info.json").write_text(json.dumps({"shard_counts": counts}))
    (meta / "split.yaml").write_text(SPLITS)
    (meta / "dataset.yaml").write_text(DATASET)


def decode(sample):
    try:
        pixels = np.asarray(Image.open(io.BytesIO(sample["image"])).convert("RGB"), np.float32)
    except OSError as error:
        raise sf.SkipSample("its image is corrupt") from error
    grid = pixels.reshape(len(pixels) // PATCH, PATCH, -1, PATCH * 3).swapaxes(1, 2)
    return {"patches": grid.reshape(-1, PATCH * PATCH * 3) / 255, "caption": sample["caption"]}


def collate(samples):
    """Lay patches and characters end to end, each with the number of its sample."""
    patches, captions = ([sample[key] for sample in samples] for key in ("patches", "caption"))
    numbers = np.arange(len(samples))
    return {
        "patches": np.concatenate(patches),
        "patch_counts": np.array([len(each) for each in patches]),
        "previous": np.array([byte for each in captions for byte in b"\0" + each[:-1]]),
        "next": np.array([byte for each in captions for byte in each]),
        "owners": numbers.repeat([len(each) for each in captions]),
    }


class Captioner(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.see, self.read = nn.Linear(PATCH * PATCH * 3, width), nn.Embedding(128, width)
        self.write = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 128))

    def forward(self, data):
        images = self.see(data["patches"]).split(data["patch_counts"].tolist())
        seen = torch.stack([image.mean(0) for image in images])
        return self.write(seen[data["owners"]] + self.read(data["previous"]))


def caption_loss(model, data):
    """Return one sum for each sample."""
    losses = nn.functional.cross_entropy(model(data), data["next"], reduction="none")
    return losses.new_zeros(len(data["patch_counts"])).index_add(0, data["owners"], losses)


def feed_of(folder, split, **settings):
    source = sf.Source(
        folder,
        split=split,
        sizes=lambda sample: len(sample["caption"]),
        extra_sizes={"patches": "json.patches"},
        transform=decode,
    )
    recipe = sf.Recipe(sources={"shapes": source}, samples_per_step=16, **settings)
    return sf.Feed(recipe, LAYOUT, collate=collate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    if not args.folder.exists():
        write_folder(args.folder)

    torch.manual_seed(0)
    model = Captioner()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in feed_of(args.folder, "train", steps=args.steps, lr=1e-2):
        loss = accumulate(model, step, caption_loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        text, patches = (
            max(len(batch.data[key]) for batch in step.batches) for key in ("next", "patches")
        )
        print(f"step {step.index}: loss {loss:.3f}, at most {text} characters, {patches} patches")
    print(f"validation loss {evaluate(model, feed_of(args.folder, 'val'), caption_loss):.3f}")


if __name__ == "__main__":
    main()
