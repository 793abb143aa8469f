"""Direct preference optimization: teach SmolLM2 to prefer short answers.

python examples/dpo.py
"""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM

import stepfeed as sf
from stepfeed.torch import Loss, accumulate, sum_by_sample, token_log_probs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--pairs-per-step", type=int, default=4)
parser.add_argument("--beta", type=float, default=0.1)
args = parser.parse_args()

pairs = [
    {
        "system": "Be helpful.",
        "question": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "short": f"{a + b}.",
        "long": f"Good question! The sum of {a} and {b} is {a + b}.",
    }
    for a in range(2, 9)
    for b in range(2, 9)
]
field = {"prompt": "question", "chosen": "short", "rejected": "long"}
recipe = sf.Recipe(
    sources={"sums": sf.Source(pairs, field=field)},
    tokenizer=args.model,
    steps=args.steps,
    samples_per_step=args.pairs_per_step,
    lr=5e-6,
)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
reference = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)


def dpo_loss(model, data):
    log_ratios = token_log_probs(model, data) - token_log_probs(reference, data)
    rewards = args.beta * sum_by_sample(log_ratios, data)  # two for each pair, padded or packed
    chosen, rejected = rewards[0::2], rewards[1::2]
    losses = -torch.nn.functional.logsigmoid(chosen - rejected)
    return Loss(losses, metrics={"accuracy": (chosen > rejected).float()})


for step in sf.Feed(recipe, sf.Layout(max_tokens=512)):
    loss = accumulate(model, step, dpo_loss, optimizer)  # the mean over the step's pairs
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step.index}: loss {loss:.3f}, accuracy {loss.metrics['accuracy']:.2f}")
