"""A potential with a shared trunk and a head for each task, on systems in DeePMD-kit's layout.

    python examples/multitask.py out --steps 200
    python examples/multitask.py out --steps 400    # goes on, with no jump in the learning rate

The data is made up: Morse potentials, with other parameters for each task.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import stepfeed as sf
from stepfeed import schedules
from stepfeed.torch import Loss, accumulate

TYPE_MAP = ["H", "O", "Cu"]
LAYOUT = sf.Layout(max_tokens=96)  # atoms, with padding
# With a decay_rate the curve does not depend on the run's length, so the run can be extended.
LR = {"type": "exp", "start_lr": 1e-2, "stop_lr": 1e-4, "decay_steps": 25, "decay_rate": 0.7}
ENERGY_WEIGHT = schedules.prefactor(schedules.from_dict(LR), start=0.02, limit=1)
FORCE_WEIGHT = schedules.prefactor(schedules.from_dict(LR), start=100, limit=1)


def distances(coord):
    return (coord[:, :, None] - coord[:, None]).square().sum(dim=-1).clamp(min=1e-6).sqrt()


def write_system(folder, names, types, depth, random, frames=64):
    """Write frames of atoms that are shaken about the points of a grid."""
    grid = 1.5 * np.indices((3, 3, 3)).reshape(3, -1).T[: len(types)]
    coord = torch.tensor(grid + random.normal(0, 0.1, (frames, *grid.shape)), requires_grad=True)
    closeness = torch.exp(1.2 + 0.2 * torch.tensor(np.add.outer(types, types)) - distances(coord))
    energy = depth * (closeness**2 - 2 * closeness).triu(1).sum(dim=(1, 2))
    [gradient] = torch.autograd.grad(energy.sum(), coord)
    (folder / "set.000").mkdir(parents=True, exist_ok=True)
    (folder / "type.raw").write_text("\n".join(map(str, types)))
    (folder / "type_map.raw").write_text("\n".join(names))
    (folder / "nopbc").touch()
    for name, values in {"coord": coord, "energy": energy, "force": -gradient}.items():
        np.save(folder / "set.000" / name, values.detach().float().reshape(frames, -1))


def write_data(folder):
    random = np.random.default_rng(0)
    for count in 1, 2, 3:
        write_system(folder / f"water/{count}", ["O", "H"], [0, 1, 1] * count, 0.3, random)
        write_system(folder / f"copper/{count}", ["Cu"], [0] * 6 * count, 0.2, random)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(TYPE_MAP), 32)
        self.trunk = nn.Sequential(nn.Linear(16, 32), nn.SiLU())
        self.heads = nn.ModuleDict({"water": nn.Linear(32, 1), "copper": nn.Linear(32, 1)})

    def forward(self, coord, atype, task):
        """Return each frame's energy, as a sum over its pairs of atoms."""
        is_real, kinds = atype >= 0, self.embedding(atype.clamp(min=0))
        shells = torch.exp(-((distances(coord)[..., None] - torch.linspace(0, 6, 16)) ** 2))
        pairs = self.heads[task](self.trunk(shells) * (kinds[:, :, None] + kinds[:, None]))
        return (pairs[..., 0] * is_real[:, :, None] * is_real[:, None]).triu(1).sum(dim=(1, 2))


def task_loss(model, data, step):
    """The forces' loss is a mean over the step's atoms, and the energy's term over its frames."""
    coord = data["coord"].requires_grad_()
    energy = model(coord, data["atype"], step.source)
    [gradient] = torch.autograd.grad(energy.sum(), coord, create_graph=True)
    atoms = data["natoms"].clamp(min=1)  # a spare row of a fixed shape has none
    energy_error = ((energy - data["energy"]).square() / atoms).sum()
    force_error = (-gradient - data["force"]).square().sum() / 3  # both are 0 on padding
    return Loss(
        FORCE_WEIGHT(step.index) * force_error,
        terms={"energy": (ENERGY_WEIGHT(step.index) * energy_error, "samples")},
        metrics={"force_mse": force_error},
    )


def train(folder, steps, layout=LAYOUT):
    if not (folder / "data").exists():
        write_data(folder / "data")
    recipe = sf.Recipe(
        sources={
            "water": sf.Source(folder / "data/water", samples_per_step=16, weight=2),
            "copper": sf.Source(folder / "data/copper", samples_per_step=4, weight=1),
        },
        type_map=TYPE_MAP,
        blend=sf.Blend(per="step", by_steps=True),
        steps=steps,
        lr=LR,
    )
    feed = sf.Feed(recipe, layout)

    torch.manual_seed(0)
    model = Potential()
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "feed": feed}
    if (checkpoint := folder / "checkpoint.pt").exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    history = []
    for step in feed:
        loss = accumulate(model, step, partial(task_loss, step=step), optimizer)
        optimizer.step()
        optimizer.zero_grad()
        history.append((step.source, step.lr, error := loss.metrics["force_mse"] ** 0.5))
        if step.index % 25 == 0:
            print(f"step {step.index:4}  {step.source:6}  lr {step.lr:.5f}  force rmse {error:.4f}")
    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    return model, history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the data and the checkpoint are kept")
    parser.add_argument("--steps", type=int, default=200)
    train(**vars(parser.parse_args()))
