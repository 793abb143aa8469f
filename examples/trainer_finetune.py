"""Fine-tune distilgpt2 on Python's own source through the Hugging Face Trainer.

    python examples/trainer_finetune.py out
    torchrun --standalone --nproc-per-node 2 examples/trainer_finetune.py out

Stop it, and run either command again: it goes on from its last checkpoint.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, TrainingArguments

import stepfeed as sf
from stepfeed.integrations.transformers import FeedTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--tokens-per-step", type=int, default=2048)
parser.add_argument("--save-steps", type=int, default=10, help="0 saves nothing")
args = parser.parse_args()

library = sysconfig.get_path("stdlib")
text = {"tokenizer": args.model, "max_length": 256, "oversize": "split"}
training = sf.Recipe(
    sources={
        "asyncio": sf.Source(f"{library}/asyncio/[a-z]*.py", document="paragraph", weight=3),
        "email": sf.Source(f"{library}/email/[a-z]*.py", document="paragraph", weight=1),
    },
    steps=args.steps,
    tokens_per_step=args.tokens_per_step,
    lr={"type": "cosine", "start_lr": 1e-4, "stop_lr": 1e-5, "warmup_ratio": 0.1},
    **text,
)
held_out = sf.Recipe(
    sources={"held_out": sf.Source(f"{library}/bisect.py", document="paragraph")},
    tokens_per_step=args.tokens_per_step,
    **text,
)
layout = sf.Layout(max_tokens=1024, packed=True)

trainer = FeedTrainer(
    AutoModelForCausalLM.from_pretrained(args.model),
    TrainingArguments(
        str(args.folder),
        use_cpu=not torch.accelerator.is_available(),
        logging_steps=10,
        save_strategy="steps" if args.save_steps else "no",
        save_steps=args.save_steps,
        save_total_limit=2,
        report_to=[],
    ),
    train_dataset=sf.Feed(training, layout),
    eval_dataset=sf.Feed(held_out, layout),
)
before = trainer.evaluate()["eval_loss"]
trainer.train(resume_from_checkpoint=any(args.folder.glob("checkpoint-*")))
after = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"held-out loss {before:.3f} -> {after:.3f}")
