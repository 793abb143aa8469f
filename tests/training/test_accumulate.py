"""`accumulate` and `causal_lm_loss` in one process."""

import subprocess
import sys
from collections import namedtuple
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from training import toys

import stepfeed as sf
from stepfeed.torch import Loss, accumulate, causal_lm_loss, sum_by_sample
from stepfeed.torch.tensors import to_device

SAMPLES = toys.documents(17)


@settings(max_examples=60)
@given(
    samples=st.builds(toys.documents, st.integers(1, 20), st.integers(0, 1000)),
    layout=st.builds(
        sf.Layout,
        st.integers(32, 200),
        packed=st.booleans(),
        round_to=st.sampled_from([1, 8]),
        count_multiple=st.sampled_from([1, 3]),
        widths=st.sampled_from([None, [16, 32]]),
    ),
    loss_per=st.sampled_from(["token", "sample"]),
    precision=st.sampled_from([(torch.float32, 1e-5), (torch.float64, 1e-12)]),
)
def test_any_layout_gives_the_gradient_of_one_big_batch(samples, layout, loss_per, precision):
    dtype, tolerance = precision
    loss, gradient = toys.big_batch(toys.TinyLM(dtype), samples, loss_per)
    model = toys.TinyLM(dtype)
    found = accumulate(model, toys.one_step(samples, layout, loss_per), causal_lm_loss)
    assert found == pytest.approx(loss, rel=tolerance)
    assert toys.relative_error(toys.gradient(model), gradient) < tolerance


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("loss_per", ["token", "sample"])
def test_samples_of_no_token_and_of_one(packed, loss_per):
    short = [{"input_ids": ids, "labels": ids} for ids in ([], [7])]
    loss, _ = toys.big_batch(toys.TinyLM(), SAMPLES[:3], loss_per)
    step = toys.one_step(short + SAMPLES[:3] + short, sf.Layout(200, packed=packed), loss_per)
    assert accumulate(toys.TinyLM(), step, causal_lm_loss) == pytest.approx(loss, rel=1e-12)


@pytest.mark.parametrize("make", [toys.TinyLM, toys.tiny_hf])
@pytest.mark.parametrize("widths", [None, [80]])
def test_empty_samples_in_a_packed_plan_keep_their_places(make, widths):
    loss, gradient = toys.big_batch(make(), SAMPLES[:3], "sample")
    batch = toys.padded(SAMPLES[:3])
    for name, pad in [("input_ids", 0), ("labels", -100), ("attention_mask", 0)]:
        first, *others = batch[name]
        empty = torch.full_like(first, pad)
        batch[name] = torch.stack([empty, first, empty, *others, empty])
    lengths, targets = batch["attention_mask"].sum(1), (batch["labels"][:, 1:] != -100).sum(1)
    layout = sf.Layout(80, packed=True, widths=widths)
    plan = sf.plan_step(lengths, layout, targets=targets, loss_per="sample")
    assert accumulate(model := make(), plan, causal_lm_loss, batch=batch) == pytest.approx(loss)
    assert toys.relative_error(toys.gradient(model), gradient) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.uint8])
@pytest.mark.parametrize("data", [{}, {"cu_seq_lens_q": torch.tensor([0, 70_001])}])
def test_a_samples_sum_outgrows_the_type_of_its_values(dtype, data):
    assert sum_by_sample(torch.ones(1, 70_001, dtype=dtype), data).tolist() == [70_001]


@pytest.mark.parametrize("packed", [False, True])
def test_a_hugging_face_model_has_its_own_loss_and_gradient(packed):
    model = toys.tiny_hf()
    loss = model(**toys.padded(SAMPLES)).loss
    loss.backward()
    gradient = toys.gradient(model)
    model.zero_grad()
    found = accumulate(model, toys.one_step(SAMPLES, sf.Layout(50, packed=packed)), causal_lm_loss)
    assert found == pytest.approx(loss.item(), rel=1e-5)
    assert toys.relative_error(toys.gradient(model), gradient) < 1e-5


def test_a_mixture_of_experts_keeps_its_balancing_loss():
    model = toys.tiny_hf("mixtral", output_router_logits=True, router_aux_loss_coef=0.1)
    expected = model(**toys.padded(SAMPLES))
    found = accumulate(model, toys.one_step(SAMPLES, None), causal_lm_loss)
    assert found.metrics == {"aux_loss": pytest.approx(0.1 * expected.aux_loss.item(), rel=1e-5)}
    assert found + found.metrics["aux_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)


def test_modules_that_name_their_input_otherwise_or_return_a_tuple():
    class WithState(nn.Embedding):
        def forward(self, x):
            return super().forward(x), None

    step = toys.one_step(SAMPLES, sf.Layout(50))
    bare = nn.Embedding(toys.VOCABULARY, toys.VOCABULARY)
    expected = pytest.approx(toys.big_batch_loss(bare, SAMPLES).item())
    assert accumulate(nn.Sequential(bare), step, causal_lm_loss) == expected
    with_state = WithState.from_pretrained(bare.weight, freeze=False)
    assert accumulate(with_state, step, causal_lm_loss) == expected


@pytest.mark.parametrize("packed", [False, True])
def test_lengths_3_and_2_have_3_targets(packed):
    step = toys.one_step([[9, 1, 2], [9, 6]], sf.Layout(8, packed=packed))
    assert (step.targets, accumulate(toys.StatedLosses(), step, toys.call)) == (3, 3.0)


def test_a_short_last_step_is_a_true_mean():
    samples = [[0, loss] for loss in range(10)]
    feed = sf.Feed(sf.Recipe(sources={"a": samples}, samples_per_step=4, shuffle=False))
    assert [accumulate(toys.StatedLosses(), step, toys.call) for step in feed] == [1.5, 5.5, 8.5]


@pytest.mark.parametrize("loss_per", ["token", "sample"])
def test_masked_micro_batches_and_steps_are_finite(loss_per):
    masked = {"input_ids": [5] * 32, "labels": [-100] * 32}
    model = toys.TinyLM()
    loss = accumulate(model, toys.one_step([masked] * 2, sf.Layout(32), loss_per), causal_lm_loss)
    assert (loss, loss.no_targets) == (0.0, True)
    assert not toys.gradient(model).any()

    step = toys.one_step([masked, *SAMPLES], sf.Layout(32), loss_per)
    loss = accumulate(model, step, causal_lm_loss)
    expected, gradient = toys.big_batch(toys.TinyLM(), SAMPLES, loss_per)
    assert (loss, loss.no_targets) == (pytest.approx(expected), False)
    assert toys.relative_error(toys.gradient(model), gradient) < 1e-12


def test_the_rate_is_set_and_the_groups_keep_their_ratio():
    model = toys.TinyLM()
    groups = [{"params": model.tokens.parameters()}, {"params": model.head.parameters(), "lr": 3}]
    optimizer, rates = torch.optim.SGD(groups, lr=1), []
    recipe = sf.Recipe(sources={"a": SAMPLES}, samples_per_step=2, steps=3, lr=lambda i: i / 4)
    for step in sf.Feed(recipe):
        accumulate(model, step, causal_lm_loss, optimizer)
        rates.append([group["lr"] for group in optimizer.param_groups])
    assert rates == [[0, 0], [0.25, 0.75], [0.5, 1.5]]
    accumulate(model, toys.one_step(SAMPLES, None), causal_lm_loss, optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_autocast_and_a_gradient_scaler():
    _, gradient = toys.big_batch(toys.TinyLM(torch.float32), SAMPLES)
    model, dtypes = toys.TinyLM(torch.float32), set()
    model.register_forward_hook(lambda _module, _inputs, logits: dtypes.add(logits.dtype))
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    step = toys.one_step(SAMPLES, sf.Layout(50))
    loss = accumulate(model, step, causal_lm_loss, autocast=torch.float16, scaler=scaler)
    assert dtypes == {torch.float16}
    assert loss == pytest.approx(toys.big_batch_loss(model, SAMPLES).item(), rel=1e-3)
    assert toys.relative_error(toys.gradient(model) / 256, gradient) < 1e-2


def test_another_frameworks_backward_and_no_sync():
    events = []

    @contextmanager
    def no_sync():
        events.append("(")
        yield
        events.append(")")

    step = toys.one_step([[1, 2]] * 3, sf.Layout(2))
    model = toys.StatedLosses()
    accumulate(model, step, toys.call, backward=lambda _: events.append("b"), no_sync=no_sync)
    assert "".join(events) == "(b)(b)b"
    assert model.weight.grad is None


@pytest.mark.parametrize("packed", [False, True])
def test_each_update_of_a_rollout_is_a_mean_over_its_own_samples(packed):
    batch = toys.padded(SAMPLES[:8])
    targets = (batch["labels"][:, 1:] != -100).sum(dim=1)
    layout = sf.Layout(40, packed=packed)
    lengths = batch["attention_mask"].sum(dim=1)
    plans = list(sf.plan_updates(lengths, layout, mini_batch_size=4, targets=targets))
    assert len(plans) == 2
    for plan in plans:
        _, gradient = toys.big_batch(toys.TinyLM(), [SAMPLES[row] for row in plan.indices])
        accumulate(model := toys.TinyLM(), plan, causal_lm_loss, batch=batch)
        assert toys.relative_error(toys.gradient(model), gradient) < 1e-12


@pytest.mark.parametrize("packed", [False, True])
def test_1000_steps_under_torch_compile_have_a_bounded_set_of_shapes(packed):
    graphs = []
    torch.compiler.reset()
    model = torch.compile(
        toys.TinyLM(), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    recipe = sf.Recipe(sources={"a": toys.documents(300)}, tokens_per_step=40, steps=1000)
    for step in sf.Feed(recipe, sf.Layout(64, packed=packed, widths=[16, 32, 64])):
        accumulate(model, step, causal_lm_loss)
    assert 2 <= len(graphs) <= 3


def test_a_mean_in_place_of_a_sum_draws_a_warning(recwarn):
    model, step = toys.tiny_hf(), toys.one_step(SAMPLES[:2], None)
    accumulate(model, step, lambda model, data: model(**data, num_items_in_batch=1).loss)
    assert not recwarn
    with pytest.warns(UserWarning, match="returned a mean"):
        accumulate(model, step, lambda model, data: model(**data).loss)


def test_a_checkpoint_may_hold_the_loss(tmp_path):
    loss = accumulate(toys.StatedLosses(), toys.one_step([[1, 2]], None), toys.call)
    torch.save({"loss": loss}, tmp_path / "run.pt")
    assert torch.load(tmp_path / "run.pt") == {"loss": 2.0}


class LastTokenOnly(nn.Embedding):
    def forward(self, input_ids):
        return super().forward(input_ids[:, -1:])


@pytest.mark.parametrize(
    ("loss_fn", "loss_per", "words"),
    [
        (lambda model, data: 1.0, "token", "returned float"),
        (lambda model, data: model(data).sum(), "sample", "one sum a sample"),
        (lambda model, data: model(data).repeat(2), "token", r"shape \(4,\) .* 2 samples"),
        (lambda model, data: model(data)[:, None], "token", r"shape \(2, 1\)"),
        (lambda m, data: Loss(m(data), auxiliary={"z": m(data)}), "token", "auxiliary loss 'z'"),
        (lambda m, data: causal_lm_loss(m, [data]), "token", "input_ids and labels, not list"),
        (lambda m, data: causal_lm_loss(LastTokenOnly(6, 6), data), "token", "for every token"),
        (lambda m, data: causal_lm_loss(nn.Identity(), data), "token", r"not shape \(2, 3\)"),
    ],
)
def test_a_loss_function_that_cannot_work_is_refused(loss_fn, loss_per, words):
    step = toys.one_step([[1, 2, 3], [4, 5]], None, loss_per)
    with pytest.raises(sf.StepfeedError, match=words):
        accumulate(toys.StatedLosses(), step, loss_fn)


def test_arguments_that_cannot_work_are_refused():
    model, step = toys.TinyLM(), toys.one_step(SAMPLES, None)
    for arguments, options, words in [
        ((model, step.batches[0]), {}, "not Batch"),
        ((step, model), {}, "must be a torch.nn.Module"),
        ((model, step), {"batch": {}}, "goes with a Plan"),
        ((model, step), {"autocast": True}, "must be a dtype"),
        ((model, sf.plan_step([2], sf.Layout(4))), {}, "holds no data"),
        ((model, toys.one_step(SAMPLES, None, dp_rank=0, dp_size=2)), {}, "not data-parallel"),
    ]:
        with pytest.raises(sf.StepfeedError, match=words):
            accumulate(*arguments, causal_lm_loss, **options)


def test_nested_data_reaches_the_device():
    pair = namedtuple("Pair", "left right")
    frozen = np.broadcast_to(1.0, (2, 2))
    moved = to_device({"a": [pair(frozen, "text")], "b": np.array(["x"])}, torch.device("meta"))
    assert (moved["a"][0].left.is_meta, moved["a"][0].right) == (True, "text")
    assert moved["b"].tolist() == ["x"]


def test_the_import_needs_no_trainer():
    names = "{'transformers', 'accelerate', 'lightning', 'torch._dynamo'}"
    code = f"import stepfeed.torch, sys; print({names} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
