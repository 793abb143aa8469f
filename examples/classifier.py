"""Fine-tune DistilBERT to tell good reviews from bad ones.

python examples/classifier.py
"""

import argparse

import torch
from transformers import AutoModelForSequenceClassification

import stepfeed as sf
from stepfeed.torch import Loss, accumulate, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

OPINIONS = {
    "negative": ["dull", "a mess from start to end", "not worth the money", "awful"],
    "positive": ["lovely", "a joy from start to end", "well worth the money", "superb"],
}


def feed_of(things, **settings):
    reviews = [
        {"review": f"The {thing} was {opinion}.", "mood": mood}
        for thing in things
        for mood, opinions in OPINIONS.items()
        for opinion in opinions
    ]
    field = {"text": "review", "label": "mood", "classes": list(OPINIONS)}
    sources = {"reviews": sf.Source(reviews, field=field)}
    recipe = sf.Recipe(sources=sources, tokenizer=args.model, samples_per_step=8, **settings)
    return sf.Feed(recipe, sf.Layout(max_tokens=256))


def class_loss(model, data):
    logits = model(data["input_ids"], attention_mask=data["attention_mask"]).logits
    losses = torch.nn.functional.cross_entropy(logits, data["labels"], reduction="none")
    return Loss(losses, metrics={"accuracy": (logits.argmax(-1) == data["labels"]).float()})


torch.manual_seed(0)
names = dict(enumerate(OPINIONS))
model = AutoModelForSequenceClassification.from_pretrained(args.model, id2label=names).train()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for step in feed_of(["film", "book", "meal", "hotel"], steps=args.steps, lr=5e-5):
    loss = accumulate(model, step, class_loss, optimizer)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step.index}: loss {loss:.3f}")

result = evaluate(model, feed_of(["concert"]), class_loss)
print(f"held-out loss {result:.3f}, accuracy {result.metrics['accuracy']:.2f}")
