"""Attention per segment, the leak check and calibration."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from training import toys

import stepfeed as sf
from stepfeed.torch import (
    accumulate,
    attend_per_segment,
    calibrate,
    causal_lm_loss,
    check_packing,
    evaluate,
)
from stepfeed.torch.calibration import fit_quadratic_cost
from stepfeed.torch.tensors import to_device

SAMPLES = toys.documents(12)
LENGTHS = [len(sample["input_ids"]) for sample in SAMPLES]
PACKED = sf.Layout(80, packed=True)
MODELS = {
    "llama": {},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "mistral": {"sliding_window": 5},
    "mixtral": {},
}


def packed_row(samples):
    [batch] = toys.one_step(samples, sf.Layout(1000, packed=True)).batches
    return to_device(batch.data, torch.device("cpu"))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("layout", [sf.Layout(80, packed=True, widths=[80]), sf.Layout(80)])
def test_attention_per_segment_has_the_gradient_of_one_big_batch(kind, layout):
    _, gradient = toys.big_batch(toys.tiny_hf(kind, **MODELS[kind]), SAMPLES)
    attend_per_segment(model := toys.tiny_hf(kind, **MODELS[kind]))
    check_packing(model)
    accumulate(model, toys.one_step(SAMPLES, layout), causal_lm_loss)
    assert toys.relative_error(toys.gradient(model), gradient) < 1e-5


def keeps_the_cache(model, data):
    logits = model(data["input_ids"], position_ids=data["position_ids"]).logits
    return nn.functional.cross_entropy(logits[0, :-1], data["labels"][0, 1:], reduction="sum")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("loss_fn", [causal_lm_loss, keeps_the_cache])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_a_stock_model_is_packed_without_set_up_and_left_as_it_was(kind, loss_fn, dtype, tolerance):
    loss, gradient = toys.big_batch(toys.tiny_hf(kind, **MODELS[kind]).to(dtype), SAMPLES)
    model, step = toys.tiny_hf(kind, **MODELS[kind]).to(dtype), toys.one_step(SAMPLES, PACKED)
    assert evaluate(model, step, loss_fn) == pytest.approx(loss, rel=tolerance)
    accumulate(model, step, loss_fn)
    assert toys.relative_error(toys.gradient(model), gradient) < tolerance
    assert (model.config.use_cache, model.config._attn_implementation) == (True, "sdpa")


def test_a_model_inside_another_has_no_cache_either():
    _, gradient = toys.big_batch(toys.tiny_hf(), SAMPLES)
    outer = nn.ModuleList([toys.tiny_hf()])
    accumulate(outer, toys.one_step(SAMPLES, PACKED), lambda m, data: keeps_the_cache(m[0], data))
    assert toys.relative_error(toys.gradient(outer), gradient) < 1e-5


def test_a_compiled_model_keeps_its_whole_graph():
    _, gradient = toys.big_batch(toys.tiny_hf(), SAMPLES)
    model = torch.compile(toys.tiny_hf(), backend="eager", fullgraph=True)
    accumulate(model, toys.one_step(SAMPLES, sf.Layout(1000, packed=True)), causal_lm_loss)
    assert toys.relative_error(toys.gradient(model), gradient) < 1e-5


def test_attention_per_segment_costs_each_sample_its_own_square():
    model = toys.tiny_hf(num_hidden_layers=1)
    step = toys.one_step([[1] * 30, [2] * 10, [3] * 20], PACKED)
    accumulate(model, step, causal_lm_loss)  # the first step has the leak check too
    with torch.profiler.profile(record_shapes=True) as profile:
        accumulate(model, step, causal_lm_loss)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    attention = [e for e in profile.events() if e.name == "aten::scaled_dot_product_attention"]
    assert sorted(event.input_shapes[0][2] for event in attention) == [10, 20, 30]
    assert not any(shape[-2:] == [60, 60] for shape in shapes)


def test_attention_per_segment_under_activation_checkpointing_and_compile():
    _, gradient = toys.big_batch(toys.tiny_hf(), SAMPLES)
    attend_per_segment(model := toys.tiny_hf())
    step = toys.one_step(SAMPLES, sf.Layout(1000, packed=True))
    accumulate(torch.compile(model, backend="eager"), step, causal_lm_loss)
    model.activation_checkpointing_enable()
    accumulate(model, step, causal_lm_loss)
    assert toys.relative_error(toys.gradient(model), 2 * gradient) < 1e-5


@pytest.mark.parametrize("use_cache", [False, True])
def test_changing_one_sample_changes_neither_logits_nor_gradient_of_the_next(use_cache):
    attend_per_segment(model := toys.tiny_hf())
    results = []
    for first in ([1, 2, 3, 4], [9, 8, 7, 6]):
        row = packed_row([first, [5, 6, 7]])
        assert row["input_ids"][0, 4:].tolist() == [5, 6, 7]
        logits = model(**row, use_cache=use_cache).logits[0, 4:]
        results.append([logits, *torch.autograd.grad(logits.square().sum(), model.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_generation_and_saved_models_are_unchanged(tmp_path):
    model = toys.tiny_hf("mistral", sliding_window=3).eval()
    prompt = torch.tensor([[3, 4, 5, 6, 7]])
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    before = model.generate(prompt, **options).logits
    attend_per_segment(model)
    torch.testing.assert_close(model.generate(prompt, **options).logits, before)
    model.save_pretrained(tmp_path)
    assert "stepfeed" not in (tmp_path / "config.json").read_text()


class IgnoresBoundaries(toys.TinyLM):
    def forward(self, input_ids):
        return super().forward(input_ids)


class IgnoresPositions(toys.TinyLM):
    def forward(self, input_ids):
        return self.head(self.tokens(input_ids) + self.positions.weight[: input_ids.shape[1]])


@pytest.mark.parametrize(
    "make",
    [
        IgnoresBoundaries,
        IgnoresPositions,
        lambda: toys.tiny_hf("bloom"),
        lambda: toys.tiny_hf("bloom").bfloat16(),
        lambda: toys.tiny_hf("mamba"),
        lambda: toys.tiny_hf("lfm2", full_attn_idxs=[1]),  # a convolution, whose leak is faint
    ],
)
def test_a_model_that_leaks_is_refused_and_never_packed(make):
    model = make()
    with pytest.raises(sf.StepfeedError, match=f"{type(model).__name__} leaks.*packed=False"):
        check_packing(model)
    assert not calibrate(model, sf.Layout(16, packed=True), [8, 2, 3]).packed
    for run in (accumulate, evaluate):
        with pytest.raises(sf.StepfeedError, match="leaks"):
            run(model, toys.one_step(SAMPLES[:2], PACKED), causal_lm_loss)
        assert run(model, toys.one_step([[1, 2]], PACKED), causal_lm_loss, check_packing=False) > 0


def test_a_model_is_checked_once_and_only_if_we_know_how_to_call_it(caplog):
    model, step, calls = toys.TinyLM(), toys.one_step([[1, 2]], PACKED), []
    model.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        accumulate(model, step, causal_lm_loss)
    assert len(calls) == 5 + 3
    accumulate(IgnoresBoundaries(), step, lambda model, data: model(data["input_ids"]).sum())
    assert not caplog.text
    accumulate(toys.tiny_hf("gpt2", n_positions=4), step, causal_lm_loss)
    assert "GPT2LMHeadModel could not be checked" in caplog.text


class RoundsByPlace(nn.Embedding):
    """It sees one token at a time, and rounds by its place in the row, as a kernel may."""

    def forward(self, input_ids):
        return super().forward(input_ids) * (1 + 2e-7 * (torch.arange(24) > 15))[:, None]


class HalvesInside(toys.TinyLM):
    def forward(self, input_ids, position_ids):
        with torch.autocast("cpu", torch.bfloat16):
            logits = super().forward(input_ids, position_ids).float()
        return logits * (1 + 2**-8 * (torch.arange(24) > 15))[:, None]


@pytest.mark.parametrize(
    "make",
    [
        toys.TinyLM,
        lambda: toys.tiny_hf("gpt2").bfloat16(),
        lambda: RoundsByPlace(50, 50),
        lambda: HalvesInside(torch.float32),
    ],
)
def test_the_check_passes_a_sound_model_and_changes_nothing(make):
    model, random_state = make(), torch.get_rng_state()
    check_packing(model)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("make", [toys.TinyLM, IgnoresBoundaries])
def test_noise_between_equal_passes_is_neither_a_leak_nor_hides_one(make):
    model, random = make(), torch.Generator().manual_seed(0)
    model.head.register_forward_hook(
        lambda _module, _inputs, logits: logits + 1e-4 * torch.randn(logits.shape, generator=random)
    )
    leaks = make is IgnoresBoundaries
    with pytest.raises(sf.StepfeedError, match="leaks") if leaks else nullcontext():
        check_packing(model)


def test_the_check_leaves_every_weight_its_gradient_under_an_outer_autocast():
    model = toys.TinyLM(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        accumulate(model, toys.one_step(SAMPLES[:2], PACKED), causal_lm_loss)
    assert all(weight.grad.any() for weight in model.parameters())


def test_a_model_that_needs_its_dense_mask_keeps_it():
    model = toys.tiny_hf("doge")
    expected = pytest.approx(toys.big_batch_loss(model, SAMPLES).item())
    assert accumulate(model, toys.one_step(SAMPLES, PACKED), causal_lm_loss) == expected
    attend_per_segment(model)
    with pytest.raises(sf.StepfeedError, match="leave its attention at 'sdpa'"):
        check_packing(model)
    with pytest.raises(sf.StepfeedError, match="TinyLM is not a Hugging Face model"):
        attend_per_segment(toys.TinyLM())


def test_calibration_keeps_the_limits_and_disturbs_nothing():
    class Noisy(toys.TinyLM):
        def forward(self, input_ids, position_ids=None):
            assert input_ids.numel() <= 64
            self.calls += 1
            return nn.functional.dropout(
                super().forward(input_ids, position_ids), 0.1, self.training
            )

    model = Noisy()
    model.register_buffer("calls", torch.tensor(0))
    accumulate(model, toys.one_step(SAMPLES, sf.Layout(64)), causal_lm_loss)
    before = [toys.gradient(model), model.calls.clone(), torch.get_rng_state()]
    layout = calibrate(model, sf.Layout(64, round_to=4, max_samples=5), LENGTHS)
    assert (layout.max_tokens, layout.round_to, layout.max_samples) == (64, 4, 5)
    torch.testing.assert_close([toys.gradient(model), model.calls, torch.get_rng_state()], before)


@pytest.mark.parametrize("packing_pays", [False, True])
def test_calibration_finds_the_costs_of_a_model_with_a_clock_of_its_own(monkeypatch, packing_pays):
    class Clocked(toys.TinyLM):
        now = 0.0

        def forward(self, input_ids, position_ids=None, cu_seq_lens_q=None):
            rows, width = input_ids.shape
            per_segment = packing_pays and cu_seq_lens_q is not None
            sizes = cu_seq_lens_q.diff().tolist() if per_segment else [width] * rows
            self.now += sum(size + 0.25 * size**2 for size in sizes)
            return super().forward(input_ids, position_ids)

    model = Clocked()
    monkeypatch.setattr("stepfeed.torch.calibration.perf_counter", lambda: model.now)
    layout = calibrate(model, sf.Layout(128), LENGTHS)
    assert (layout.quadratic_cost, layout.packed) == (0.25, packing_pays)


def test_noise_never_gives_a_negative_cost():
    assert fit_quadratic_cost([10, 20], [2.0, 1.9]) == 0
    assert fit_quadratic_cost([10, 20], [0.9, 2.0]) == 1


@pytest.mark.parametrize(("lengths", "words"), [([], "4 tokens"), ([9], "over max_tokens 8")])
def test_calibration_refuses_lengths_that_cannot_work(lengths, words):
    with pytest.raises(sf.StepfeedError, match=words):
        calibrate(toys.TinyLM(), sf.Layout(8), lengths)
