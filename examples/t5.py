"""Fine-tune T5 to write dates in words, through the Hugging Face Trainer.

python examples/t5.py out
"""

import argparse
from datetime import date, timedelta

import torch
from transformers import AutoModelForSeq2SeqLM, TrainingArguments

import stepfeed as sf
from stepfeed.integrations.transformers import FeedTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--model", default="google-t5/t5-small")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()


def feed_of(days, **settings):
    dates = [date(1990, 1, 1) + timedelta(day) for day in days]
    records = [{"iso": str(each), "words": f"{each.day} {each:%B %Y}"} for each in dates]
    field = {"source": "write out the date: {iso}", "target": "words"}
    sources = {"dates": sf.Source(records, field=field)}
    recipe = sf.Recipe(sources=sources, tokenizer=args.model, samples_per_step=8, **settings)
    return sf.Feed(recipe, sf.Layout(max_tokens=256))  # for sources and targets, with padding


on_cpu = not torch.accelerator.is_available()
trainer = FeedTrainer(
    AutoModelForSeq2SeqLM.from_pretrained(args.model),
    TrainingArguments(args.folder, use_cpu=on_cpu, save_strategy="no", report_to=[]),
    train_dataset=feed_of(range(0, 10_000, 10), steps=args.steps, lr=5e-4),
    eval_dataset=feed_of(range(5, 10_000, 1250)),
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"held-out loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
