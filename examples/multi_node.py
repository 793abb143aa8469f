"""DDP over several machines. Run this on each, with its own --node-rank:

    torchrun --nnodes 2 --node-rank 0 --nproc-per-node 8 \\
        --master-addr FIRST_MACHINE --master-port 29500 examples/multi_node.py /shared/run.pt

The losses are the same on any number of machines, and it resumes on any other number.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from tiny_llama import held_out_recipe, tiny_llama, training_recipe
from torch.nn.parallel import DistributedDataParallel

import stepfeed as sf
from stepfeed.torch import accumulate, causal_lm_loss, evaluate

checkpoint = Path(sys.argv[1])  # every machine must see it
device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

layout = sf.Layout(max_tokens=512)
feed = sf.Feed(training_recipe(), layout)
model = DistributedDataParallel(tiny_llama().to(device))
optimizer = torch.optim.AdamW(model.parameters())
parts = {"model": model.module, "optimizer": optimizer, "feed": feed}
if checkpoint.exists():
    for name, state in torch.load(checkpoint, map_location="cpu").items():
        parts[name].load_state_dict(state)

for step in feed:
    loss = accumulate(model, step, causal_lm_loss, optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if (step.index + 1) % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step.index + 1}: loss {loss:.3f}")
        partial = checkpoint.with_suffix(".partial")  # a kill must not leave half a checkpoint
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(checkpoint)

held_out = evaluate(model, sf.Feed(held_out_recipe(), layout), causal_lm_loss)
if dist.get_rank() == 0:
    print(f"held-out loss {held_out:.3f} on {dist.get_world_size()} ranks")
del model  # DDP holds the group, whose threads must end before Python does
dist.destroy_process_group()
