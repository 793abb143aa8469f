"""The container never changes the maths."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from data.containers import CONTAINERS, as_csv, batch_of, outcome, recipe_of, table_of
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import stepfeed as sf

TEXT = st.text('ab ,"\né', min_size=1, max_size=8).map("x{}".format)
LAYOUTS = st.sampled_from([sf.Layout(64), sf.Layout(64, packed=True)])
RECIPES = st.fixed_dictionaries(
    {"samples_per_step": st.integers(1, 4), "shuffle": st.booleans(), "seed": st.integers(0, 9)}
).flatmap(
    lambda recipe: st.sampled_from(
        [recipe | {"max_length": 60}]
        + [recipe | {"max_length": 4, "oversize": how} for how in ("split", "truncate", "skip")]
    )
)
FLAWS = {
    "a negative token": lambda record: {"input_ids": [-1, *record["input_ids"][1:]]},
    "no tokens": lambda record: {n: [] for n, v in record.items() if isinstance(v, list)},
    "a mask of another length": lambda record: {"loss_mask": [1] * 9},
    "a label of -1": lambda record: {"labels": [-1] * len(record["input_ids"])},
}


@st.composite
def token_records(draw):
    """Records, and the keys of their source."""
    labels = draw(st.sampled_from([None, "tokens", "some rows", "class", "label"]))
    masks = draw(st.sets(st.sampled_from(["loss_mask", "completion_mask", "response_mask"])))
    is_padded, shift = draw(st.booleans()), draw(st.integers(0, 1))
    keep = draw(st.lists(st.sampled_from(["gain", "log_p", "score", "rewards"]), unique=True))
    name = draw(st.sampled_from(["input_ids", "input_ids", "Input_IDs", "tokens"]))

    def record():
        size = draw(st.integers(2, 7))

        def each(values, count=size):
            return draw(st.lists(values, min_size=count, max_size=count))

        fields = {"input_ids": each(st.integers(0, 70_000))}
        if labels == "class":
            fields["labels"] = draw(st.integers(0, 3))
        elif labels == "label":
            fields |= {} if masks else {"label": draw(st.integers(0, 3))}
        elif labels == "tokens" or (labels and draw(st.booleans())):
            fields["labels"] = each(st.sampled_from([-100, 7]))
        fields |= {mask: each(st.integers(0, 1), size - shift) for mask in sorted(masks)}
        if is_padded:
            real = draw(st.integers(1, size))
            fields["attention_mask"] = sorted([1] * real + [0] * (size - real), reverse=shift)
        half = st.integers(-9, 9).map(lambda number: number + 0.5)
        others = {"gain": each(half), "log_p": each(half, size - 1), "rewards": each(half, 3)}
        return fields | others | {"score": draw(half)}

    records = [record() for _ in range(draw(st.integers(1, 7)))]
    flaw = draw(st.sampled_from([None] * 4 + list(FLAWS)))
    if flaw and not (flaw == "a label of -1" and labels == "class"):
        records.append((flawed := record()) | FLAWS[flaw](flawed))
    records = [{name if k == "input_ids" else k: v for k, v in r.items()} for r in records]
    keys = {"field": "tokens"} if name == "tokens" else {}
    return records, keys | {"keep": keep, "bad_records": draw(st.sampled_from(["error", "skip"]))}


@st.composite
def text_records(draw):
    message = st.fixed_dictionaries({"role": st.just("user"), "content": TEXT})
    answer = st.fixed_dictionaries({"role": st.just("assistant"), "content": TEXT})
    fields = draw(
        st.sampled_from(
            [
                {"text": TEXT | st.just("")},
                {"text": TEXT, "input_ids": st.just([1, 2])},
                {"prompt": TEXT, "completion": TEXT},
                {"messages": st.tuples(message, answer).map(list)},
            ]
        )
    )
    record = st.fixed_dictionaries(fields | {"score": st.integers(0, 9)})
    keys = {
        "keep": st.sampled_from([None, ["score"]]),
        "bad_records": st.sampled_from(["error", "skip"]),
    }
    return draw(st.lists(record, min_size=1, max_size=6)), draw(st.fixed_dictionaries(keys))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.add_special_tokens(["</s>"])
    made.save(str((folder := tmp_path_factory.mktemp("tokenizer")) / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}a:{% endif %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def assert_all_agree(folder, records, keys, recipe, layout):
    found = {
        name: outcome(recipe_of(save(records, folder), recipe, **keys), layout)
        for name, save in CONTAINERS.items()
    }
    for name, each in found.items():
        assert each == found["list"], name


@settings(max_examples=150)
@given(token_records(), RECIPES, LAYOUTS)
def test_tokens(tmp_path_factory, made, recipe, layout):
    assert_all_agree(tmp_path_factory.mktemp("tokens"), *made, recipe, layout)


@settings(max_examples=40)
@given(text_records(), RECIPES, LAYOUTS)
def test_texts_prompts_and_chats(tmp_path_factory, tokenizer, made, recipe, layout):
    recipe = recipe | {"tokenizer": tokenizer}
    assert_all_agree(tmp_path_factory.mktemp("texts"), *made, recipe, layout)


@pytest.fixture(params=CONTAINERS)
def held(request, tmp_path):
    return lambda *records: CONTAINERS[request.param](list(records), tmp_path)


def test_a_class_is_one_target(held):
    batch = batch_of(
        held({"input_ids": [5, 6, 7], "labels": 1}, {"input_ids": [8, 9], "labels": 0})
    )
    assert (batch["labels"], batch["targets"]) == ([1, 0], 2)


def test_a_mask_may_be_one_shorter_than_its_tokens(held):
    batch = batch_of(held({"input_ids": [5, 6, 7], "loss_mask": [0, 1]}))
    assert (batch["labels"], batch["loss_mask"]) == ([[-100, -100, 7]], [[0, 1, 0]])


@pytest.mark.parametrize("name", ["response_mask", "action_mask", "label_mask"])
def test_the_usual_names_of_masks(held, name):
    batch = batch_of(held({"input_ids": [5, 6, 7], name: [0, 0, 1]}))
    assert (batch["labels"], batch["targets"]) == ([[-100, -100, 7]], 1)
    assert batch[name] == [[0, 0, 1]]


@pytest.mark.parametrize("classes", [[1, 0], [0.5, 2.5]])
def test_label_is_a_class_and_keeps_its_name(held, classes, caplog):
    data = held(*({"input_ids": [5, 6, 7], "label": each} for each in classes))
    batch = batch_of(data)
    assert (batch["label"], batch["labels"], batch["targets"]) == (classes, [[-100, 6, 7] * 2], 2)
    assert "or `keep: {label: sample}` to train on the tokens" in caplog.text
    caplog.clear()
    assert batch_of(data, keep=["label"]) == batch
    assert batch_of(data, keep={"label": "sample"}) == batch | {"targets": 4}
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("fields", "targets"),
    [
        ({"label": 1, "labels": [-100, -100, 7, 8]}, 2),
        ({"label": 1, "response_mask": [0, 0, 1, 1]}, 2),
        ({"label": "spam"}, 3),
        ({"label": [1, 0]}, 3),
        ({"action_mask": [1, 0, 1, 1, 0, 1]}, 3),  # the legal moves of a game
        ({"response_mask": [1, 1]}, 3),
    ],
)
def test_a_usual_name_in_another_use_is_an_ordinary_field(held, fields, targets):
    data, (name, value) = held({"input_ids": [5, 6, 7, 8], **fields}), next(iter(fields.items()))
    batch = batch_of(data, keep=[name])
    assert (batch[name], batch["targets"]) == ([value], targets)
    batch = batch_of(data, keep=[])
    assert (name in batch, batch["targets"]) == (False, targets)


@pytest.mark.parametrize(
    ("fields", "version"),
    [({"label": 1}, 3), ({"response_mask": [0, 0, 1]}, 3), ({"label": "spam"}, None)],
)
def test_a_state_records_the_correction_only_where_it_applies(held, fields, version):
    state = sf.Feed(recipe_of(held({"input_ids": [5, 6, 7], **fields}))).state_dict()
    assert state["sources"]["s"].get("reading") == version


def test_a_mask_of_the_response_alone_is_warned_of(held, caplog):
    batch_of(held({"input_ids": [5, 6, 7, 8], "response_mask": [1, 1]}))
    assert "'response_mask'" in caplog.text


def test_the_label_of_a_whole_record_in_a_csv_stays_a_string(tmp_path):
    path = as_csv([{"x": 1, "label": 2}, {"x": 1, "label": [3, 4]}], tmp_path)
    assert batch_of(path)["label"] == ["2", "[3, 4]"]


def test_an_episode_log_knows_the_usual_names(tmp_path):
    for name, values, targets in [("label", [1], 1), ("response_mask", [[0, 0, 1, 1]], 2)]:
        log = sf.EpisodeLog(tmp_path / name)
        log.append({"input_ids": [[5, 6, 7, 8]], name: values})
        log.finish()
        batch = batch_of(log)
        assert (batch[name], batch["targets"]) == (values, targets)


def test_padding_is_dropped_from_every_field(held):
    record = {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "labels": [0, 5, -100, 7]}
    record |= {"gain": [0.0, 0.5, 1.5, 2.5], "log_p": [0.0, -1.5, -2.5]}
    batch = batch_of(held(record), keep=["gain", "log_p"])
    assert (batch["input_ids"], batch["labels"]) == ([[5, 6, 7]], [[-100, -100, 7]])
    assert (batch["gain"], batch["log_p"]) == ([[0.5, 1.5, 2.5]], [[-1.5, -2.5, 0]])


def test_a_fields_kind_does_not_depend_on_its_neighbours(held):
    data = held(*({"input_ids": [1] * size, "rewards": [1.5, 2.5, 3.5]} for size in (4, 8, 3)))
    [step] = sf.Feed(recipe_of(data, keep=["rewards"]), sf.Layout(8, max_samples=1))
    assert [batch.data["rewards"].tolist() for batch in step.batches] == [[[1.5, 2.5, 3.5]]] * 3


def test_keep_settles_a_doubt_about_a_fields_kind(held):
    alike = [{"input_ids": [1, 2], "rewards": [0.5, 1.5]}] * 64
    data = held(*alike, {"input_ids": [1, 2, 3], "rewards": [2.5, 3.5]})
    with pytest.raises(sf.StepfeedError, match=r"2 values for 3 tokens.*keep: \{rewards: sample\}"):
        batch_of(data, keep=["rewards"])
    assert batch_of(data, keep={"rewards": "sample"})["rewards"][-2:] == [[0.5, 1.5], [2.5, 3.5]]


@pytest.mark.parametrize("tokens", [{"input_ids": [1, 2]}, {"text": "a"}])
def test_a_word_among_kept_numbers_is_a_bad_record(tmp_path, tokens):
    records = [tokens | {"score": score} for score in (0.5, "n/a", float("inf"))]
    for data in (records, as_csv(records, tmp_path)):
        batch = partial(batch_of, data, {"tokenizer": "bytes"})
        with pytest.raises(sf.StepfeedError, match="'score' is 'n/a', not a number"):
            batch(keep=["score"])
        assert batch(keep=["score"], bad_records="skip")["score"] == [0.5, float("inf")]
        assert batch(keep={"score": "text"})["score"][1] == "n/a"


def test_a_column_of_text_stays_text_in_a_csv(tmp_path):
    for cells, keep in ((["72", "1,080", "0.50"], {"id": "text"}), (["007", "x", "y"], ["id"])):
        (path := tmp_path / "a.csv").write_text(
            "input_ids,id\n" + "".join(f'[1],"{c}"\n' for c in cells)
        )
        assert batch_of(path, keep=keep)["id"] == cells


def test_arrays_as_pandas_writes_them_to_a_csv(tmp_path):
    records = [
        {"input_ids": list(range(size)), "gain": [1.0, -2.5] * (size // 2)} for size in (2, 60)
    ]
    table_of(records).to_pandas().to_csv(path := tmp_path / "a.csv")
    assert batch_of(path, keep=["gain"]) == batch_of(records)
    with pytest.raises(sf.StepfeedError, match="not a list of 64-bit integers but a text"):
        batch_of(pd.read_csv(path))
    pd.DataFrame({"input_ids": [np.arange(2000)]}).to_csv(path)  # NumPy prints only its ends
    with pytest.raises(sf.StepfeedError, match="line 2: the tokens are"):
        batch_of(path)


def test_a_gap_in_a_kept_field_is_a_bad_record(held):
    data = held({"input_ids": [1], "reward": 0.5}, {"input_ids": [2]})
    with pytest.raises(sf.StepfeedError, match="it has no 'reward'"):
        batch_of(data, keep=["reward"])


def test_text_that_wins_over_tokens_is_warned_of_unless_it_is_named(held, caplog):
    batch = partial(batch_of, held({"text": "ab", "input_ids": [5, 6]}), {"tokenizer": "bytes"})
    assert batch(field="text")["input_ids"] == [[*b"ab", 256]]
    assert batch(field="input_ids")["input_ids"] == [[5, 6]]
    assert caplog.text == ""
    assert batch() == batch(field="text")
    assert "has `text` and `input_ids`" in caplog.text


def test_decimal_commas_do_not_pass_for_text(tmp_path):
    (path := tmp_path / "a.csv").write_text("input_ids;score\n[1, 2];0,5\n[3];1,25\n")
    with pytest.raises(sf.StepfeedError, match="line 2: 'score' is '0,5', not a number"):
        batch_of(path, keep=["score"])


def test_a_text_keeps_its_class_and_its_answer(held):
    data = held(
        {"text": "ab", "labels": 1, "answer": "x"}, {"text": "c", "labels": 0, "answer": "y"}
    )
    batch = batch_of(data, {"tokenizer": "bytes"}, keep=["labels", "answer"])
    assert (batch["labels"], batch["answer"], batch["targets"]) == ([1, 0], ["x", "y"], 2)


def test_fields_that_are_left_out_are_named(held, caplog):
    data = held({"input_ids": [1, 2], "gain": [0.5, 1.5], "score": 3, "name": "a"})
    assert batch_of(data, keep=["gain"]).keys() & {"gain", "score", "name"} == {"gain"}
    assert "the fields ['score'] are left out" in caplog.text
    caplog.clear()
    assert "gain" not in batch_of(data, keep=[])
    assert caplog.text == ""


def test_a_misspelt_field_in_keep_is_refused(held):
    with pytest.raises(sf.StepfeedError, match=r"no field 'gian' .*'gain'.*`keep`"):
        batch_of(held({"input_ids": [1, 2], "gain": [0.5, 1.5]}), keep=["gian"], bad_records="skip")


def test_a_row_with_no_tokens_is_counted_or_skipped(held, caplog):
    data = held({"input_ids": [1, 2]}, {"input_ids": []}, {"input_ids": [3]})
    for bad_records, sizes in (("error", [2, 0, 1]), ("skip", [2, 1]), ("error", [2, 0, 1])):
        [step] = sf.Feed(recipe_of(data, bad_records=bad_records))
        assert step.samples.sizes.tolist() == sizes
    assert caplog.text.count("1 of its rows have no tokens") == 2


def test_a_translation_is_counted_whole_and_needs_a_collate(held):
    pairs = [([1, 2], [3, 4, 5]), ([1, 2], [3, 4]), ([1, 2, 3], [4])]
    data = held(*({"input_ids": source, "labels": target} for source, target in pairs))
    [step] = sf.Feed(recipe_of(data), collate=lambda samples: [list(s["labels"]) for s in samples])
    assert (step.targets, sorted(step.batches[0].data)) == (6, [[3, 4], [3, 4, 5], [4]])
    with pytest.raises(sf.StepfeedError, match="give the feed a `collate`"):
        batch_of(data)


def test_given_sizes_keep_the_padding(held):
    data = held({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "length": 3})
    batch = batch_of(data, sizes="length")
    assert (batch["labels"], batch["targets"]) == ([[-100, 6, -100]], 1)


def test_a_collate_gets_python_samples_as_they_are_but_for_padding():
    records = [
        {"input_ids": (5, 6), "attention_mask": mask, "id": "a"} for mask in ([1, 1], [1, 0])
    ]
    [step] = sf.Feed(recipe_of([*records, {"input_ids": [-1]}], bad_records="skip"), collate=list)
    whole, trimmed = step.batches[0].data
    assert whole is records[0]
    np.testing.assert_equal(trimmed, {"input_ids": [5], "attention_mask": [1], "id": "a"})
    [step] = sf.Feed(recipe_of(records, field=None), collate=list)
    assert step.batches[0].data == records
