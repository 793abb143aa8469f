"""A step on the best device that there is: a GPU with NCCL, or else the CPU with gloo."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from training import toys

import stepfeed as sf
from stepfeed.torch import accumulate, calibrate, causal_lm_loss, chunked, evaluate, segments

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
SAMPLES = toys.documents(30)
PACKED = sf.Layout(100, packed=True, widths=[100])
MODELS = {
    "llama": {},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "mistral": {"sliding_window": 5},
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("layout", [PACKED, sf.Layout(100)])
@pytest.mark.parametrize(("autocast", "tolerance"), [(None, 1e-5), (torch.bfloat16, 0.02)])
def test_the_gradient_is_that_of_one_big_batch_on_the_cpu(kind, layout, autocast, tolerance):
    loss, expected = toys.big_batch(toys.tiny_hf(kind, **MODELS[kind]), SAMPLES)
    model, step = toys.tiny_hf(kind, **MODELS[kind]).to(DEVICE), toys.one_step(SAMPLES, layout)
    for run in (evaluate, accumulate):
        found = run(model, step, causal_lm_loss, autocast=autocast)
        assert found == pytest.approx(loss, rel=tolerance)
    assert toys.relative_error(toys.gradient(model), expected) < tolerance


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_attends_within_segments(dtype):
    """Sharp attention, so that a wrong scale, mask or pairing of heads would show."""
    _, expected = toys.big_batch(toys.tiny_hf(initializer_range=0.2), SAMPLES)
    model = toys.tiny_hf(initializer_range=0.2).to(DEVICE, dtype)
    model.activation_checkpointing_enable()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        accumulate(model, toys.one_step(SAMPLES, PACKED), causal_lm_loss)
    assert toys.relative_error(toys.gradient(model), expected) < 0.05
    has_kernel = DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    assert any("varlen" in event.name for event in profile.events()) == has_kernel


def test_logits_in_chunks(monkeypatch):
    _, expected = toys.big_batch(toys.tiny_hf(vocab_size=300), SAMPLES)
    monkeypatch.setattr(chunked, "CPU_CHUNK", 1)
    monkeypatch.setattr(chunked, "DEVICE_CHUNK", 1)
    model = toys.tiny_hf(vocab_size=300).to(DEVICE)
    accumulate(model, toys.one_step(SAMPLES, PACKED), causal_lm_loss)
    assert toys.relative_error(toys.gradient(model), expected) < 1e-5


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_rank_of_the_devices_own_backend(wrapper, tmp_path, monkeypatch):
    terms, expected = toys.two_terms_in_one_batch(toys.tiny_hf(), SAMPLES)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = dist.get_default_backend_for_device(DEVICE)
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = toys.tiny_hf().to(DEVICE)
        if wrapper == "ddp":
            model = DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh(DEVICE.type, (1,)))
        loss = accumulate(model, toys.one_step(SAMPLES, PACKED), toys.two_terms)
        found = toys.gradient(model)
        del model
    finally:
        dist.destroy_process_group()
    assert loss.metrics == pytest.approx(terms, rel=1e-5)
    assert toys.relative_error(found, expected) < 1e-5


def test_calibration_and_workers_beside_a_busy_device():
    model = toys.tiny_hf().to(DEVICE)
    layout = calibrate(model, sf.Layout(64), [len(each["input_ids"]) for each in SAMPLES])
    _, expected = toys.big_batch(toys.tiny_hf(), SAMPLES)
    accumulate(model, toys.one_step(SAMPLES, layout, workers=1), causal_lm_loss)
    assert toys.relative_error(toys.gradient(model), expected) < 1e-5


class CountsWaits(TorchFunctionMode):
    """Counts the calls that would wait for an accelerator."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("tolist", "item", "equal", "__bool__", "__int__", "nonzero")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_packed_pass_waits_for_the_device_twice_whatever_its_layers_and_samples(kind):
    model = toys.tiny_hf(kind, num_hidden_layers=8, **MODELS[kind]).to(DEVICE)
    segments.attend_per_segment(model)
    [batch] = toys.one_step(SAMPLES, sf.Layout(1000, packed=True)).batches
    data = {name: torch.as_tensor(each, device=DEVICE) for name, each in batch.data.items()}
    with CountsWaits() as waits:
        model(**data | {"labels": None}, use_cache=False)
    assert 1 <= waits.count <= 2
