"""An Accelerate loop on a feed, which resumes from its checkpoint on any number of processes.

python examples/accelerate_loop.py out
accelerate launch examples/accelerate_loop.py out
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from tiny_llama import tiny_llama, training_recipe

import stepfeed as sf
from stepfeed.torch import accumulate, causal_lm_loss

checkpoint = Path(sys.argv[1])
accelerator = Accelerator(cpu=not torch.accelerator.is_available())

model = tiny_llama()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

# Not passed to `prepare`: a feed already gives each rank its own share.
feed = sf.Feed(training_recipe(), sf.Layout(max_tokens=512, packed=True))
accelerator.register_for_checkpointing(feed)
if checkpoint.exists():
    accelerator.load_state(checkpoint)

for step in feed:
    loss = accumulate(model, step, causal_lm_loss, optimizer, backward=accelerator.backward)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if (step.index + 1) % 10 == 0:
        accelerator.print(f"step {step.index + 1}: loss {loss:.3f}")
        accelerator.save_state(checkpoint)
accelerator.end_training()
