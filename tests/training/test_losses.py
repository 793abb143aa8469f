"""Log-probabilities in chunks, a loss's terms, and each source's loss."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from training import toys
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, BertConfig

import stepfeed as sf
from stepfeed.torch import Loss, accumulate, causal_lm_loss, chunked, evaluate, token_log_probs

SAMPLES = toys.documents(9)
WORDS = 300
BATCH = toys.padded(SAMPLES)
BATCH["labels"][1, 1:3] = torch.tensor([128, WORDS - 1])  # in other chunks than the first
LAYOUTS = [sf.Layout(32, count_multiple=4), sf.Layout(64, widths=[32]), sf.Layout(50, packed=True)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CPU_CHUNK", 1)


class Shapes(TorchDispatchMode):
    """The shapes of all that is computed."""

    def __enter__(self):
        self.seen = set()
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.seen.add(tuple(result.shape))
        return result


def from_full_logits(model, batch):
    output = model(batch["input_ids"])
    logits = getattr(output, "logits", output)[:, :-1]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = nn.functional.cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="none")
    return nn.functional.pad(-losses, (1, 0))


def compare(model, tolerance=1e-5, batch=BATCH):
    """Check the values and the gradient, and return whether the logits were made in chunks."""
    upstream = torch.randn(batch["labels"].shape, generator=torch.Generator().manual_seed(0))
    weights, results = [weight for weight in model.parameters() if weight.requires_grad], []
    for function in (from_full_logits, token_log_probs):
        with Shapes() as shapes:
            values = function(model, batch)
            gradients = torch.autograd.grad((values * upstream).sum(), weights)
        results.append((toys.flat([values]), toys.flat(gradients)))
    for expected, found in zip(*results, strict=True):
        assert toys.relative_error(found, expected) < tolerance
    assert not values[batch["labels"] == -100].any()
    labelled = int((batch["labels"][:, 1:] != -100).sum())
    is_whole = any(len(shape) > 1 and shape[-1] == WORDS for shape in shapes.seen)
    return (labelled, 128) in shapes.seen and not is_whole


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 0.2}),
        ("granite", {"logits_scaling": 0.1}),
        ("cohere", {"logit_scale": 8.0}),
        ("phi", {}),  # its head has a bias
    ],
)
def test_chunks_keep_what_a_stock_model_does_to_its_logits(kind, settings):
    model = toys.tiny_hf(kind, vocab_size=WORDS, **settings)
    assert compare(model)
    assert "forward" not in vars(model.lm_head)
    assert not model._forward_hooks


class Finishing(nn.Module):
    def __init__(self, finish, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.finish = finish
        self.to(dtype)

    def forward(self, input_ids):
        return self.finish(self.head(self.tokens(input_ids)))

    def get_output_embeddings(self):
        return self.head


def rule_out_a_word(logits):
    logits.contiguous()[..., 200] = -1e4
    return logits


def look_without_gradients(logits):
    with torch.no_grad():
        assert (logits * 2).max() > 0
    return logits


@pytest.mark.parametrize(
    ("finish", "in_chunks"),
    [
        (lambda logits: 30 * torch.sigmoid((logits + 1) / 7.5), True),
        (lambda logits: 1 - logits.clamp(max=0.5).to(logits.dtype), True),
        (lambda logits: logits.tanh(), True),
        (lambda logits: logits.mul_(3), False),
        (lambda logits: logits * torch.linspace(1, 2, WORDS), False),
        (lambda logits: logits * logits.sigmoid(), False),
        (lambda logits: logits.cumsum(dim=1), False),
        (rule_out_a_word, False),
        (look_without_gradients, False),
    ],
)
def test_anything_else_is_done_on_the_full_logits(finish, in_chunks):
    assert compare(Finishing(finish), 1e-12) == in_chunks


def test_hooks_and_frozen_parts_are_respected():
    model = Finishing(lambda logits: logits)
    model.head.register_forward_hook(lambda _module, _inputs, logits: logits * 2)
    model.register_forward_hook(lambda _module, _inputs, logits: logits.tanh())
    for frozen in (model.head, model.tokens):
        model.requires_grad_(True)
        frozen.requires_grad_(False)
        assert compare(model, 1e-12)


def test_half_precision():
    assert compare(Finishing(torch.tanh, torch.bfloat16), 0.02)
    model = Finishing(lambda logits: logits, torch.float32)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as Accelerate does
    assert compare(model, 0.02)


def test_no_label_gives_zeros_and_a_label_outside_the_vocabulary_is_refused():
    model = Finishing(torch.tanh)
    values = token_log_probs(model, BATCH | {"labels": torch.full_like(BATCH["labels"], -100)})
    values.sum().backward()
    assert not values.any()
    assert not toys.gradient(model).any()
    with pytest.raises(sf.StepfeedError, match="label 300 is outside the model's vocabulary"):
        token_log_probs(model, BATCH | {"labels": torch.full_like(BATCH["labels"], WORDS)})


def test_a_masked_language_model_is_refused():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=WORDS, intermediate_size=8, **sizes)
    for kind in (AutoModelForMaskedLM, AutoModelForCausalLM):
        with pytest.raises(sf.StepfeedError, match=r"masked language model.*is_decoder=True"):
            causal_lm_loss(kind.from_config(config), BATCH)
    config.is_decoder = True
    assert compare(AutoModelForCausalLM.from_config(config).eval())


def test_a_language_model_is_not_averaged_over_classes():
    samples = [{"input_ids": [1, 2, 3, 4], "label": 1}]
    for run in (accumulate, evaluate):
        with pytest.raises(sf.StepfeedError, match=r"keep: {label: sample}"):
            run(toys.TinyLM(), toys.one_step(samples, None), causal_lm_loss)
    source = sf.Source(samples, keep={"label": "sample"})
    [step] = sf.Feed(sf.Recipe(sources={"a": source}, samples_per_step=1))
    plain = accumulate(toys.TinyLM(), toys.one_step([[1, 2, 3, 4]], None), causal_lm_loss)
    assert accumulate(toys.TinyLM(), step, causal_lm_loss) == plain


@pytest.mark.parametrize("layout", LAYOUTS)
def test_terms_are_means_over_the_steps_own_counts(layout):
    terms, gradient = toys.two_terms_in_one_batch(toys.TinyLM(), SAMPLES)
    batch = toys.padded(SAMPLES)
    targets = (batch["labels"][:, 1:] != -100).sum(dim=1)
    plan = sf.plan_step(batch["attention_mask"].sum(dim=1), layout, targets=targets)
    for step, options in [(toys.one_step(SAMPLES, layout), {}), (plan, {"batch": batch})]:
        loss = accumulate(model := toys.TinyLM(), step, toys.two_terms, **options)
        assert loss.metrics == pytest.approx(terms, rel=1e-12)
        assert toys.relative_error(toys.gradient(model), gradient) < 1e-12
    assert loss.by_source == {}
    loss = evaluate(model, toys.two_sources(SAMPLES, layout, "sample", 4), toys.two_terms)
    assert loss.metrics == pytest.approx(terms, rel=1e-12)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda sums: {"terms": {"e": sums}}, r"such as \(total, 'samples'\)"),
        (lambda sums: {"terms": {"e": (sums, "sample")}}, "over 'sample'.*'samples'"),
        (lambda sums: {"terms": {"e": (sums.repeat(3), "samples")}}, "term 'e' has shape"),
        (lambda sums: {"terms": {"e": (sums, "tokens")}, "metrics": {"e": 1}}, "both named"),
        (lambda sums: {"terms": {"e": (sums, ["tokens", "samples"][sums > 2])}}, "over both"),
    ],
)
def test_a_term_that_cannot_work_is_refused(options, words):
    step = toys.one_step([[1, 2], [4, 5]], sf.Layout(2))
    with pytest.raises(sf.StepfeedError, match=words):
        accumulate(toys.StatedLosses(), step, lambda m, data: Loss(m(data), **options(m(data))))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss_per", ["token", "sample"])
def test_each_sources_mean_loss(layout, loss_per):
    model, sources = toys.TinyLM(), {"a": SAMPLES[:2], "b": SAMPLES[2:]}
    means = {n: toys.big_batch_loss(model, own, loss_per).item() for n, own in sources.items()}
    [step] = toys.two_sources(SAMPLES, layout, loss_per)
    assert accumulate(model, step, causal_lm_loss).by_source == pytest.approx(means, rel=1e-12)
    feed = toys.two_sources(SAMPLES, layout, loss_per, 2)
    assert evaluate(model, feed, causal_lm_loss).by_source == pytest.approx(means, rel=1e-12)


def test_a_source_without_targets_and_a_loss_of_one_number_give_no_mean():
    [step] = toys.two_sources([[1], [2], [0, 3]], None)
    assert accumulate(toys.StatedLosses(), step, toys.call).by_source == {"b": 3}
    assert accumulate(toys.StatedLosses(), step, lambda m, data: m(data).sum()).by_source == {}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_loss_on_a_shorter_field_serves_a_feed_and_a_plan(layout):
    def ratio_loss(model, data):
        new = token_log_probs(model, data)[:, 1:]
        return (new - data["old"][:, : new.shape[1]]).exp()[data["labels"][:, 1:] != -100].sum()

    model, batch = toys.TinyLM(), toys.padded(SAMPLES)
    batch["old"] = from_full_logits(model, batch)[:, 1:].detach()
    rows = zip(SAMPLES, batch["old"].tolist(), strict=True)
    samples = [sample | {"old": old[: len(sample["input_ids"]) - 1]} for sample, old in rows]
    targets = (batch["labels"][:, 1:] != -100).sum(dim=1)
    plan = sf.plan_step(batch["attention_mask"].sum(dim=1), layout, targets=targets)
    assert accumulate(model, toys.one_step(samples, layout), ratio_loss) == pytest.approx(1)
    assert accumulate(model, plan, ratio_loss, batch=batch) == pytest.approx(1)
