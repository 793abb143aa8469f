"""Embeds texts of very different lengths with little padding, then searches them.

    python examples/embed_texts.py "sort a list"

The texts are the docstrings of some of Python's own modules.
"""

import inspect
import sys
from importlib import import_module

import torch
from transformers import AutoModel, AutoTokenizer

from stepfeed import subbatching

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ["heapq", "json", "shutil", "textwrap"]


@torch.inference_mode()
def embed(token_ids, *, tokenizer, model):
    """Return a unit vector for each text: the mean of its tokens' states."""
    inputs = tokenizer.pad({"input_ids": token_ids}, return_tensors="pt").to(model.device)
    summed = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(summed).cpu()


def embed_all(texts, tokenizer, model, max_tokens=2048):
    token_ids = tokenizer(texts, truncation=True, max_length=256)["input_ids"]
    # `subbatching.map` takes the same arguments, when neither option is wanted.
    vectors = subbatching.Mapper(progress=True, halve_on_oom=True).map(
        embed,
        token_ids,
        costs=[len(ids) for ids in token_ids],
        max_cost=max_tokens,
        tokenizer=tokenizer,
        model=model,
    )
    return torch.stack(vectors)


def main(query="remove a folder and everything in it"):
    texts = {
        f"{module.__name__}.{name}": text
        for module in map(import_module, MODULES)
        for name in module.__all__
        if (text := inspect.getdoc(getattr(module, name)))
    }
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    vectors = embed_all([query, *texts.values()], tokenizer, model)
    scores, best = (vectors[1:] @ vectors[0]).topk(3)
    for score, index in zip(scores, best, strict=True):
        print(f"{score:.2f} {list(texts)[index]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
