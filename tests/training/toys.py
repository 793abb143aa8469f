"""Tiny models and data, and the plain static training that everything is compared with."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import stepfeed as sf

VOCABULARY = 50
LONGEST = 32


class TinyLM(nn.Module):
    """A plain module that returns logits, keeps packed samples apart and never casts down."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(VOCABULARY, 16)
        self.positions = nn.Embedding(64, 16)
        self.mix = nn.Linear(16, 48)
        self.up = nn.Linear(16, 16)
        self.head = nn.Linear(16, VOCABULARY)
        self.to(dtype)

    def forward(self, input_ids, position_ids=None):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        segment = (position_ids == 0).cumsum(dim=1)
        visible = (segment[:, :, None] == segment[:, None, :]).tril()
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        hidden = hidden + functional.scaled_dot_product_attention(
            *self.mix(hidden).chunk(3, dim=-1), attn_mask=visible
        )
        return self.head(self.up(hidden).tanh())

    def get_output_embeddings(self):
        return self.head


class StatedLosses(nn.Module):
    """Each token's loss is its id, times a weight of 1."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, data):
        from stepfeed.torch import sum_by_sample

        return sum_by_sample(self.weight * data["input_ids"] * (data["labels"] != -100), data)


def call(model, data):
    return model(data)


def two_terms(model, data):
    """A loss over targets, a term over samples and a term over tokens."""
    from stepfeed.torch import Loss, sum_by_sample, token_log_probs

    log_probs = token_log_probs(model, data)
    summed = -sum_by_sample(log_probs, data)
    terms = {"square": (summed.square(), "samples"), "odds": (log_probs.expm1().sum(), "tokens")}
    return Loss(summed, terms=terms)


def two_terms_in_one_batch(model, samples):
    """Return the terms of `two_terms` and its gradient, with nothing of stepfeed's."""
    batch = padded(samples)
    output = model(batch["input_ids"])
    logits, targets = getattr(output, "logits", output)[:, :-1], batch["labels"][:, 1:]
    losses = functional.cross_entropy(logits.mT, targets, reduction="none")
    square = losses.sum(dim=1).square().mean()
    odds = (-losses).expm1().sum() / batch["attention_mask"].sum()
    (losses.sum() / (targets != -100).sum() + square + odds).backward()
    return {"square": square.item(), "odds": odds.item()}, gradient(model)


def two_sources(samples, layout, loss_per="token", step_size=None):
    sources = {"a": samples[:2], "b": samples[2:]}
    size = step_size or len(samples)
    return sf.Feed(sf.Recipe(sources=sources, samples_per_step=size, loss_per=loss_per), layout)


def tiny_hf(kind="llama", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "intermediate_size": 48, "num_key_value_heads": 2}
    special = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | special | settings)
    return AutoModelForCausalLM.from_config(config)


def documents(count, seed=0, longest=LONGEST):
    """Token samples of very different lengths. In every third, the start is a masked prompt."""
    random = np.random.default_rng(seed)
    samples = []
    for row in range(count):
        ids = random.integers(1, VOCABULARY, int(longest ** random.uniform(0.25, 1))).tolist()
        prompt = len(ids) // 2 if row % 3 == 0 else 0
        samples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return samples


def one_step(samples, layout, loss_per="token", **options):
    recipe = sf.Recipe(
        sources={"all": samples}, samples_per_step=len(samples), shuffle=False, loss_per=loss_per
    )
    [step] = sf.Feed(recipe, layout, **options)
    return step


def padded(samples):
    def pad(name, value):
        rows = [torch.tensor(sample[name]) for sample in samples]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    ids = pad("input_ids", 0)
    return {"input_ids": ids, "labels": pad("labels", -100), "attention_mask": (ids > 0).long()}


def big_batch_loss(model, samples, loss_per="token"):
    """The mean loss of one padded batch, with nothing of stepfeed's."""
    batch = padded(samples)
    output = model(batch["input_ids"])
    logits, targets = getattr(output, "logits", output)[:, :-1], batch["labels"][:, 1:]
    losses = functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    counts = (targets != -100).sum(dim=1)
    if loss_per == "token":
        return losses.sum() / counts.sum()
    return (losses.sum(dim=1)[counts > 0] / counts[counts > 0]).mean()


def big_batch(model, samples, loss_per="token"):
    loss = big_batch_loss(model, samples, loss_per)
    loss.backward()
    return loss.item(), gradient(model)


def flat(tensors):
    whole = [part.full_tensor() if hasattr(part, "full_tensor") else part for part in tensors]
    return torch.cat([part.detach().flatten() for part in whole]).cpu().double().numpy()


def gradient(model):
    return flat(weight.grad for weight in model.parameters())


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
