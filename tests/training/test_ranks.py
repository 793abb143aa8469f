"""Steps on real gloo ranks give the loss and the gradient of one big batch."""

import pytest
import torch
from training import rank_jobs, toys

from stepfeed import Layout

SAMPLES = toys.documents(23)
LAYOUTS = [
    *(Layout(budget, packed=packed) for budget in (32, 50, 1000) for packed in (False, True)),
    Layout(64, widths=[8, 32]),
    Layout(64, packed=True, widths=[64], round_to=4, count_multiple=4),
]
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12}


def assert_one_big_batch(results, samples, dtype=torch.float64, loss_per="token"):
    loss, gradient = toys.big_batch(toys.TinyLM(dtype), samples, loss_per)
    assert results
    for found_loss, found_gradient in results:
        assert found_loss == pytest.approx(loss, rel=TOLERANCE[dtype])
        assert toys.relative_error(found_gradient, gradient) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("wrapper", "dtype", "loss_per"),
    [
        ("ddp", torch.float32, "token"),
        ("ddp", torch.float64, "token"),
        ("ddp", torch.float64, "sample"),
        ("ddp finding unused", torch.float64, "token"),
        ("ddp static", torch.float64, "token"),
        ("fsdp", torch.float32, "token"),
        ("fsdp", torch.float64, "sample"),
        ("fsdp deferred", torch.float64, "token"),
    ],
)
def test_three_ranks_have_the_gradient_of_one_big_batch(on_ranks, wrapper, dtype, loss_per):
    for results in on_ranks(3, rank_jobs.gradients, wrapper, dtype, SAMPLES, LAYOUTS, loss_per):
        assert_one_big_batch(results, SAMPLES, dtype, loss_per)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_rank_with_only_a_filler_runs_and_weighs_nothing(on_ranks, wrapper):
    for results in on_ranks(4, rank_jobs.gradients, wrapper, torch.float64, SAMPLES[:3], LAYOUTS):
        assert_one_big_batch(results, SAMPLES[:3])


def test_a_plan_over_a_rollout(on_ranks):
    results = on_ranks(3, rank_jobs.rollout_gradient, SAMPLES, Layout(40, packed=True))
    assert_one_big_batch(results, SAMPLES)


@pytest.mark.parametrize("kind", ["tensor parallel", "hybrid"])
def test_a_device_mesh(on_ranks, kind):
    assert_one_big_batch(on_ranks(4, rank_jobs.mesh_gradient, kind, SAMPLES), SAMPLES)


def test_a_feed_over_all_ranks_is_refused_under_tensor_parallelism(on_ranks):
    for message in on_ranks(4, rank_jobs.mesh_gradient, "no group", SAMPLES):
        assert "dp_size 4, but the model's data-parallel group has 2 ranks" in message


def test_gradients_that_the_user_averages(on_ranks):
    assert_one_big_batch(on_ranks(3, rank_jobs.own_averaging, SAMPLES), SAMPLES)


@pytest.mark.parametrize("packed", [False, True])
def test_ddp_syncs_a_stock_model_once_a_step(on_ranks, packed):
    _, expected = toys.big_batch(toys.tiny_hf(), SAMPLES)
    for micro_batches, syncs, gradient in on_ranks(3, rank_jobs.count_ddp_syncs, SAMPLES, packed):
        assert (micro_batches > 1, syncs) == (True, 1)
        assert toys.relative_error(gradient, expected) < 1e-5


@pytest.mark.parametrize("defer", [False, True])
def test_fsdp_syncs_once_a_step_if_asked(on_ranks, defer):
    for micro_batches, syncs in on_ranks(2, rank_jobs.count_fsdp_syncs, SAMPLES, defer):
        assert micro_batches > 1
        assert syncs == (1 if defer else micro_batches)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(("loss_per", "mean"), [("token", 1.0), ("sample", 2.0)])
def test_one_target_of_loss_4_and_three_of_loss_0(on_ranks, size, loss_per, mean):
    layouts = [Layout(budget, packed=packed) for budget in (4, 8) for packed in (False, True)]
    samples = [[9, 4], [9, 0, 0, 0]]
    results = on_ranks(size, rank_jobs.stated_means, samples, layouts, loss_per)
    assert results == [[(pytest.approx(mean), pytest.approx(mean), False)] * 4] * size


def test_a_step_without_targets_is_a_flagged_zero(on_ranks):
    masked = [{"input_ids": [5, 6], "labels": [-100, -100]}] * 3
    results = on_ranks(2, rank_jobs.stated_means, masked, [Layout(2)], "token")
    assert results == [[(0.0, 0.0, True)]] * 2


@pytest.mark.parametrize("size", [1, 4])
def test_auxiliary_losses_and_metrics_are_global_means(on_ranks, size):
    samples = [sample["input_ids"] for sample in SAMPLES]
    tokens = [token for sample in samples for token in sample]
    targets = [token for sample in samples for token in sample[1:]]
    main, mean_id = sum(targets) / len(targets), sum(tokens) / len(tokens)
    expected = {"mean_id": mean_id, "twice": 2 * main, "length": len(tokens) / len(samples)}
    for loss, metrics, gradient in on_ranks(size, rank_jobs.with_auxiliary, samples):
        assert (loss, gradient) == pytest.approx((main, main + mean_id), rel=1e-12)
        assert metrics == pytest.approx(expected, rel=1e-12)


def test_two_terms_and_each_sources_loss_on_three_ranks(on_ranks):
    samples, model = SAMPLES[:11], rank_jobs.capped()
    terms, gradient = toys.two_terms_in_one_batch(model, samples)
    sources = {"a": samples[:2], "b": samples[2:]}
    by_source = {name: toys.big_batch_loss(model, own).item() for name, own in sources.items()}
    layouts = [Layout(32, count_multiple=4), Layout(50, packed=True), Layout(1000)]
    for results in on_ranks(3, rank_jobs.two_terms, samples, layouts):
        assert len(results) == 15
        for found_terms, found_by_source, found_gradient in results:
            assert found_terms == pytest.approx(terms, rel=1e-5)
            assert found_by_source == pytest.approx(by_source, rel=1e-5)
            assert toys.relative_error(found_gradient, gradient) < 1e-5


def test_heads_that_a_last_micro_batch_leaves_unused(on_ranks):
    results = on_ranks(2, rank_jobs.unused_heads, [0, 0, 0, 1])
    assert results == [[0.75, 0.25, None]] * 2


def test_fsdp_keeps_apart_the_heads_that_different_ranks_use(on_ranks):
    tasks, model = [0, 1, 1, 0, 0, 1, 0], rank_jobs.Tasks()
    (model(tasks) / len(tasks)).backward()
    expected = rank_jobs.gradients_by_name(model)
    for results in on_ranks(2, rank_jobs.sharded_heads, tasks):
        for way, tolerance in [("plain", 1e-5), ("deferred", 1e-5), ("deferred in bfloat16", 0.05)]:
            assert results[way].keys() == expected.keys()  # the third head has no gradient
            for name, gradient in expected.items():
                assert toys.relative_error(results[way][name], gradient) < tolerance
        assert "upgrade to torch 2.13" in results["older torch"]
        assert "to the fully_shard of its parent" in results["each head"]


@pytest.mark.parametrize(
    ("about", "words"),
    [
        ("seed", "rank 1 has another recipe, data or layout than rank 0"),
        ("data", "rank 1 has another recipe, data or layout than rank 0"),
        ("layout", "rank 1 has another recipe, data or layout than rank 0"),
        ("step", "rank 1 has another step number than rank 0"),
        ("weights", "Call set_weights on all of them"),
        ("step of the weights", "Call set_weights on all of them"),
        ("dp_rank", "the shares of dp_rank [0, 0]"),
        ("unwrapped", "the model is not data-parallel"),
    ],
)
def test_ranks_that_disagree_all_find_out_at_the_first_step(on_ranks, about, words):
    for message in on_ranks(2, rank_jobs.disagreement, about):
        assert words in message


@pytest.mark.parametrize(
    ("size", "wrapper", "loss_per"),
    [(3, "ddp", "token"), (3, "fsdp", "sample"), (16, None, "token")],
)
def test_evaluation_counts_each_of_10_samples_once(on_ranks, size, wrapper, loss_per):
    samples = SAMPLES[:10]
    mean = toys.big_batch_loss(toys.TinyLM(), samples, loss_per).item()
    expected = (pytest.approx(mean, rel=1e-12), 10, [sample["input_ids"] for sample in samples])
    assert on_ranks(size, rank_jobs.evaluation, wrapper, samples, loss_per) == [expected] * size


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_calibration_agrees_across_ranks_and_leaves_no_gradient(on_ranks, wrapper):
    _, expected = toys.big_batch(toys.TinyLM(), SAMPLES)
    layouts, gradients = zip(
        *on_ranks(2, rank_jobs.calibrated_then_trained, wrapper, SAMPLES), strict=True
    )
    assert layouts[0] == layouts[1]
    assert toys.relative_error(gradients[0], expected) < 1e-12
