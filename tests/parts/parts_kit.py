"""Records of pairs, classes and translations, under the tokenizer of bytes."""

import numpy as np

import stepfeed as sf

END = 256
PAIR = {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}
CLASS = {"text": "text", "label": "label"}
TRANSLATION = {"source": "source", "target": "target"}


def records_of(field, count, seed=0, longest=12):
    """Texts of very different lengths."""
    random = np.random.default_rng(seed)

    def text():
        return "".join(random.choice(list("abcdefgh"), int(longest ** random.uniform(0, 1))))

    return [
        {part: int(random.integers(3)) if part == "label" else text() for part in field}
        for _ in range(count)
    ]


def recipe_of(data, field, recipe=(), **keys):
    usual = {"tokenizer": "bytes", "samples_per_step": 999, "shuffle": False}
    return sf.Recipe(sources={"s": sf.Source(data, field=field, **keys)}, **usual | dict(recipe))


def only_batch(*arguments, **keys):
    [step] = sf.Feed(recipe_of(*arguments, **keys), sf.Layout(9999))
    [batch] = step.batches
    return step, batch.data


def ended(text):
    return [*text.encode(), END]
