"""What goes wrong in a first job on audio, and what is said about it."""

import re
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional

import stepfeed as sf
from stepfeed import schedules
from stepfeed.errors import StepfeedError
from stepfeed.torch import Loss, accumulate

CLIPS = [{"duration": 1 + n / 100, "text": "a" * n, "letters": n} for n in range(80)]


def clips(count=8, **keys):
    return sf.Source(CLIPS[:count], **{"sizes": "duration", "size_unit": 0.01} | keys)


def steps_of(source, layout=None, collate=list):
    recipe = sf.Recipe(sources={"clips": source}, samples_per_step=8, shuffle=False)
    return list(sf.Feed(recipe, layout, collate=collate))


def test_sizes_in_different_units_are_not_added_up():
    sources = {"a": clips(), "b": clips(size_unit=0.08)}
    with pytest.raises(StepfeedError, match=r"sources\.b\.size_unit: is 0.08, .* 'a' is 0.01"):
        sf.Recipe(sources=sources, tokens_per_step=900)
    recipe = sf.Recipe(sources=sources, tokens_per_step=900, blend=sf.Blend(per="step"))
    assert "'b' has a `size_unit` that is 0.08" in sf.forecast(recipe).warnings[0]
    same = sf.Recipe(sources={"a": clips(), "b": clips(), "text": [[1, 2]]}, tokens_per_step=900)
    assert "size_unit" not in str(sf.forecast(same))


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: torch.zeros(rows, 107, 4),
        lambda rows: {"features": torch.zeros(rows, 107, 4), "frames": torch.ones(rows)},
        lambda rows: (torch.zeros(rows, 17_120), torch.ones(rows)),
    ],
)
def test_a_collate_that_drops_decoded_samples_draws_one_warning(collate, caplog):
    steps_of(clips(16), collate=lambda samples: collate(len(samples)))
    assert not caplog.text
    steps_of(clips(16), collate=lambda samples: collate(len(samples) - 1))
    assert caplog.text.count("returned 7 rows for 8 samples") == 1


@pytest.mark.parametrize(
    ("source", "packed", "shape"),
    [
        (clips(), True, (7, 200)),
        (clips(), False, (1, 900)),  # joined
        (clips(), False, (4, 2, 107)),  # in pairs
        (clips(), False, (7, 8, 4)),  # time first
        (clips(), False, (7,)),  # statistics
        (sf.Source([[1, 2, 3]] * 8), False, (6, 4)),  # tokens, packed by the collate
        (sf.Source(np.ones((8, 7, 3))), False, (7, 3)),  # summed
    ],
)
def test_other_batches_with_fewer_rows_draw_none(source, packed, shape, caplog):
    steps_of(source, sf.Layout(2000, packed=packed), lambda samples: np.zeros(shape))
    assert not caplog.text


def ctc(scores, **keys):
    log_probs = scores.expand(9, 8, 3).log_softmax(-1)
    return functional.ctc_loss(log_probs, torch.ones(8, 2).long(), [9] * 8, [2] * 8, **keys)


def term(total):
    return Loss(torch.zeros(()), terms={"extra": (total, "samples")})


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        (ctc, "the loss function returned a mean"),
        (lambda x: term(ctc(x)), "term 'extra' is a mean"),
        (lambda x: term(x.mean()), "term 'extra' is a mean"),
        (lambda x: term(0.02 * x.mean()), "term 'extra' is a mean"),
        (lambda x: ctc(x, reduction="sum"), None),
        (lambda x: term(0.02 * x.sum()), None),
        (lambda x: term(0.02 * (x.mean() * 3)), None),
        (lambda x: term(torch.tensor(0.5) * x.sum()), None),
    ],
)
def test_a_mean_draws_a_warning_and_a_sum_none(loss, said):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accumulate(torch.nn.Linear(1, 3), steps_of(clips())[0], lambda model, _: loss(model.bias))
    means = [str(each.message) for each in caught if "a mean" in str(each.message)]
    assert [each.startswith(said) for each in means] == ([True] if said else [])


@pytest.mark.parametrize("letters", ["letters", lambda clip: len(clip["text"])])
def test_the_advice_for_rows_over_an_extra_limit_works_at_once(letters):
    source = clips(extra_sizes={"letters": letters}, where="letters > 0")
    layout = sf.Layout(2000, extra_limits={"letters": 4})
    with pytest.raises(StepfeedError, match=r"has 7 letters.*largest of 3 rows") as caught:
        steps_of(source, layout)
    if where := re.search(r'where: "(.*)"', str(caught.value)):
        source = source.replace(where=where[1])
    else:
        assert "rows [5, 6, 7] in `exclude`" in str(caught.value)
        source = source.replace(exclude=[5, 6, 7])
    assert steps_of(source, layout)[0].samples.rows.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("keys", [{"targets": "text"}, {"extra_sizes": {"letters": "text"}}])
def test_a_text_in_place_of_its_length_is_told_of_functions(keys):
    with pytest.raises(StepfeedError, match=r"column of numbers.*len\(sample\['text'\]\)"):
        steps_of(clips(**keys))


def test_a_bucket_for_each_duration_draws_a_warning(caplog):
    steps_of(clips(80, bucket=lambda clip: round(clip["duration"], 1)))
    assert not caplog.text
    steps_of(clips(80, bucket="duration"))
    assert "80 `bucket` labels in its first 80 rows" in caplog.text


def test_a_prefactor_of_a_block_is_told_to_build_it():
    with pytest.raises(StepfeedError, match=r"lr: must be a schedule, not a dict.*from_dict"):
        schedules.prefactor({"type": "exp", "start_lr": 1e-3}, 1000, 1)
