"""DPO, a classifier and T5: through stepfeed, and as one big batch with nothing of stepfeed's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from parts.parts_kit import CLASS, PAIR, TRANSLATION, ended, records_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from training import toys

import stepfeed as sf
from stepfeed.torch import accumulate, causal_lm_loss, sum_by_sample, token_log_probs

PADDED = [sf.Layout(56), sf.Layout(9999), sf.Layout(100, widths=[8, 28], round_to=4)]
PACKED = [sf.Layout(56, packed=True), sf.Layout(96, packed=True, widths=[96], round_to=4)]


def padded(rows, value):
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)


def llama(**settings):
    return toys.tiny_hf(vocab_size=257, num_hidden_layers=1, **settings)


def dpo_loss(model, data):
    """The reference gives each token the same probability."""
    rewards = sum_by_sample(token_log_probs(model, data) + 5 * (data["labels"] >= 0), data)
    return -functional.logsigmoid(0.5 * (rewards[0::2] - rewards[1::2]))


def dpo_in_one_batch(model, records):
    def rewards(side):
        ids = padded([ended(record["prompt"] + record[side]) for record in records], 0)
        starts = torch.tensor([len(record["prompt"]) for record in records])
        is_answer = (ids > 0) & (torch.arange(ids.shape[1]) >= starts[:, None])
        log_probs = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        return ((log_probs + 5) * is_answer[:, 1:]).sum(dim=1)

    return -functional.logsigmoid(0.5 * (rewards("chosen") - rewards("rejected"))), None


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=257, num_hidden_layers=1, num_labels=3, **sizes)
    return BertForSequenceClassification(config).eval()


def class_loss(model, data):
    logits = model(data["input_ids"], attention_mask=data["attention_mask"]).logits
    return functional.cross_entropy(logits, data["labels"], reduction="none")


def classes_in_one_batch(model, records):
    ids = padded([ended(record["text"]) for record in records], 0)
    labels = torch.tensor([record["label"] for record in records])
    logits = model(ids, attention_mask=ids > 0).logits
    return functional.cross_entropy(logits, labels, reduction="none"), None


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=257, decoder_start_token_id=0, **sizes)
    return T5ForConditionalGeneration(config).eval()


def translations_in_one_batch(model, records):
    ids = padded([ended(record["source"]) for record in records], 0)
    labels = padded([ended(record["target"]) for record in records], -100)
    logits = model(ids, attention_mask=ids > 0, labels=labels).logits
    losses = functional.cross_entropy(logits.mT, labels, reduction="none")
    return losses.sum(dim=1), (labels >= 0).sum(dim=1)


class Task(NamedTuple):
    field: dict
    model: Callable
    loss_fn: Callable
    in_one_batch: Callable  # each record's summed loss; and its targets, unless it has one
    layouts: list

    def feed(self, count, layout, loss_per="token"):
        records = records_of(self.field, count)
        halves = {"a": records[:1], "b": records[1:]}
        sources = {name: sf.Source(half, field=self.field) for name, half in halves.items()}
        settings = {"tokenizer": "bytes", "samples_per_step": count, "loss_per": loss_per}
        return sf.Feed(sf.Recipe(sources=sources, **settings), layout)

    def expected(self, count, loss_per="token"):
        """Return the loss, each source's loss and the gradient."""
        sums, targets = self.in_one_batch(model := self.model(), records_of(self.field, count))
        targets = torch.ones(count) if targets is None else targets

        def mean(part):
            if loss_per == "sample":
                return (sums[part] / targets[part]).mean()
            return sums[part].sum() / targets[part].sum()

        (loss := mean(slice(None))).backward()
        by_source = {"a": mean(slice(1)).item(), "b": mean(slice(1, None)).item()}
        return loss.item(), by_source, toys.gradient(model)

    def found(self, model, count, loss_per="token"):
        results = []
        for layout in self.layouts:
            [step] = self.feed(count, layout, loss_per)
            loss = accumulate(model, step, self.loss_fn)
            results.append((float(loss), loss.by_source, toys.gradient(model)))
            model.zero_grad()
        return results


TASKS = {
    "dpo": Task(PAIR, llama, dpo_loss, dpo_in_one_batch, PADDED + PACKED),
    "classifier": Task(CLASS, bert, class_loss, classes_in_one_batch, PADDED),
    "t5": Task(TRANSLATION, t5, causal_lm_loss, translations_in_one_batch, PADDED),
}


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in list(model.modules()):
        if type(part).__name__ in ("LlamaDecoderLayer", "BertLayer", "T5Block"):
            fully_shard(part, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def on_a_rank(counts):
    return {
        (name, wrap.__name__, count): task.found(model, count)
        for name, task in TASKS.items()
        for wrap in (DistributedDataParallel, sharded)
        for model in [wrap(task.model())]
        for count in counts
    }
