"""Two tasks with a shared trunk, on point sets that are sized by their atoms.

    python examples/multitask.py out --steps 200
    python examples/multitask.py out --steps 400    # goes on, with no jump in the learning rate

Molecules are labelled with an energy, and clusters with each atom's number of neighbours.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import stepfeed as sf
from stepfeed.torch import accumulate

# With a decay_rate the curve does not depend on the run's length, so the run can be extended.
LR = {"type": "exp", "start_lr": 1e-2, "stop_lr": 1e-4, "decay_steps": 50, "decay_rate": 0.7}


def point_set(random, fewest, most):
    count = random.integers(fewest, most + 1)
    points = random.uniform(0, count ** (1 / 3), (count, 3)).astype(np.float32)
    distances = np.linalg.norm(points[:, None] - points, axis=-1) + 99 * np.eye(count)
    return {
        "points": points,
        "energy": (np.exp(-2 * distances) - np.exp(-distances)).sum() / 2,
        "neighbours": (distances < 1).sum(axis=1),
    }


def collate(samples, label):
    """Pad the point sets to one size. Labels stay a list, since their shapes differ by task."""
    points = [torch.from_numpy(sample["points"]) for sample in samples]
    return {
        "points": nn.utils.rnn.pad_sequence(points, batch_first=True),
        "real": nn.utils.rnn.pad_sequence([torch.ones(len(p)) for p in points], batch_first=True),
        "labels": [torch.tensor(sample[label], dtype=torch.float32) for sample in samples],
    }


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(16, 32), nn.SiLU())
        self.heads = nn.ModuleDict({"molecules": nn.Linear(32, 1), "clusters": nn.Linear(32, 1)})

    def forward(self, points, real, task):
        """Return a number for each atom, from how many others lie at each distance."""
        shells = torch.exp(-((5 * torch.cdist(points, points)[..., None] - torch.arange(16)) ** 2))
        others = real[:, None] * (1 - torch.eye(real.shape[1]))
        around = (shells * others[..., None]).sum(dim=2) / 4
        return self.heads[task](self.trunk(around)).squeeze(-1) * real


def task_loss(model, data, task):
    """Return each sample's loss, summed over its atoms."""
    by_atom, atoms = model(data["points"], data["real"], task), data["real"].sum(dim=1)
    if task == "molecules":
        return (by_atom.sum(dim=1) - torch.stack(data["labels"])) ** 2 / atoms
    return ((by_atom - nn.utils.rnn.pad_sequence(data["labels"], batch_first=True)) ** 2).sum(dim=1)


def train(folder, steps):
    random = np.random.default_rng(0)
    molecules = [point_set(random, 3, 12) for _ in range(4000)]
    clusters = [point_set(random, 20, 60) for _ in range(500)]

    def atoms(sample):
        return len(sample["points"])

    recipe = sf.Recipe(
        sources={
            "molecules": sf.Source(molecules, sizes=atoms, weight=2),
            "clusters": sf.Source(clusters, sizes=atoms, weight=1),
        },
        blend=sf.Blend(per="step"),
        tokens_per_step=256,  # atoms
        steps=steps,
        lr=LR,
    )
    collates = {
        "molecules": partial(collate, label="energy"),
        "clusters": partial(collate, label="neighbours"),
    }
    feed = sf.Feed(recipe, sf.Layout(max_tokens=128), collate=collates)

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "feed": feed}
    if (checkpoint := folder / "checkpoint.pt").exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    history = []
    for step in feed:
        loss = accumulate(model, step, partial(task_loss, task=step.source), optimizer)
        optimizer.step()
        optimizer.zero_grad()
        history.append((step.source, step.lr, float(loss)))
        if step.index % 25 == 0:
            print(f"step {step.index:4}  {step.source:9}  lr {step.lr:.5f}  loss {loss:.4f}")
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    return model, history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--steps", type=int, default=200)
    train(**vars(parser.parse_args()))
