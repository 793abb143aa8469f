"""Steer the mix by each source's held-out loss: the worse a source does, the more it is seen.

    python examples/steer_weights.py run.pt

Stop it, and run it again: it resumes from `run.pt` with the same weights, samples and losses.
"""

import argparse
import math
from pathlib import Path

import torch
from tiny_llama import LIBRARY, tiny_llama

import stepfeed as sf
from stepfeed.torch import accumulate, causal_lm_loss, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--stop-after", type=int, help="a step, as if the job were preempted")
args = parser.parse_args()

packages = ("email", "json", "logging")
recipe = sf.Recipe(
    sources={name: sf.Source(f"{LIBRARY}/{name}/*.py", document="paragraph") for name in packages},
    tokenizer="bytes",
    tokens="40K",
    tokens_per_step=2048,
    max_length=256,
    oversize="concat",
    holdout=0.03,
    lr={"type": "cosine", "start_lr": 1e-2, "stop_lr": 1e-3},
)
layout = sf.Layout(max_tokens=1024)
feed, held_out = sf.Feed(recipe, layout), sf.Feed(recipe.held_out(), layout)
model = tiny_llama()
optimizer = torch.optim.AdamW(model.parameters())
parts = {"model": model, "optimizer": optimizer, "feed": feed}
if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint).items():
        parts[name].load_state_dict(state)

for step in feed:
    loss = accumulate(model, step, causal_lm_loss, optimizer)
    optimizer.step()
    optimizer.zero_grad()
    if (step.index + 1) % 5 == 0:
        # Every rank gets the same losses, and so sets the same weights.
        losses = evaluate(model, held_out, causal_lm_loss).by_source
        feed.set_weights({name: math.exp(2 * losses[name]) for name in packages})
        torch.save({name: part.state_dict() for name, part in parts.items()}, args.checkpoint)
    shares = ", ".join(f"{name} {step.metrics[f'target_share/{name}']:.1%}" for name in packages)
    print(f"step {step.index}: loss {loss:.6f}, {shares}")
    if step.index == args.stop_after:
        break
