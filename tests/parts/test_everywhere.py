"""Pairs, classes and translations in every container, in workers, on resuming and in reports."""

import json
from pathlib import Path

import pytest
from chats.chat_kit import FULL, saved, turn
from data.containers import CONTAINERS, outcome, plain
from parts.parts_kit import CLASS, PAIR, TRANSLATION, recipe_of, records_of
from typer.testing import CliRunner

import stepfeed as sf
from stepfeed.cli.app import app


def chats(*texts):
    return [turn(role, text) for role, text in zip(("user", "assistant"), texts, strict=False)]


def with_labels(*labels):
    return [{"text": f"text {n}", "label": label} for n, label in enumerate(labels)]


CASES = {
    "pairs": (PAIR, [*records_of(PAIR, 5), {"prompt": "a", "chosen": "b"}]),
    "pairs of chats": (
        PAIR,
        [
            {"prompt": chats(q), "chosen": turn("assistant", q), "rejected": chats("", "no")[1:]}
            for q in "abc"
        ],
    ),
    "whole chats": (
        PAIR,
        [
            {"prompt": "a", "chosen": chats("a", "b"), "rejected": chats("a", "c")},
            {"chosen": chats("d", "e"), "rejected": chats("d", "f")},
        ],
    ),
    "classes": (CLASS, with_labels(1, 0, None, 2)),
    "truths": (CLASS, with_labels(True, False, None)),
    "scores": (CLASS, with_labels(1.0, 0.1, None, -2.0)),
    "names": (CLASS, with_labels("good", "bad", None, "good")),
    "names in `labels`": (
        {"text": "text", "label": "labels"},
        [{"text": "a", "labels": "good"}, {"text": "b", "labels": "bad"}],
    ),
    "translations": (
        {"source": "say {source}", "target": "target"},
        [*records_of(TRANSLATION, 5), {"source": "a"}],
    ),
}


@pytest.mark.parametrize(("field", "records"), CASES.values(), ids=CASES)
def test_the_container_changes_nothing(field, records, tmp_path):
    settings = {"tokenizer": saved(FULL), "samples_per_step": 2, "shuffle": True}
    found = {
        name: outcome(
            recipe_of(hold(records, tmp_path), field, settings, bad_records="skip"), sf.Layout(64)
        )
        for name, hold in CONTAINERS.items()
    }
    assert isinstance(found["list"], list)
    assert found == dict.fromkeys(CONTAINERS, found["list"])


@pytest.mark.parametrize("field", [PAIR, CLASS, TRANSLATION])
def test_workers_and_resuming_change_nothing(field):
    recipe = recipe_of(records_of(field, 9), field, {"samples_per_step": 4, "shuffle": True})
    alone, ahead = (
        [plain(b.data) for step in sf.Feed(recipe, sf.Layout(48), workers=n) for b in step.batches]
        for n in (0, 2)
    )
    assert alone == ahead
    first, *rest = sf.Feed(recipe)
    (resumed := sf.Feed(recipe, sf.Layout(64), dp_rank=1, dp_size=3)).load_state_dict(first.state)
    assert [(s.samples, s.targets) for s in resumed] == [(s.samples, s.targets) for s in rest]


def command(field, record, *words):
    Path("a.jsonl").write_text(json.dumps(record))
    source = {"data": "a.jsonl", "field": field}
    recipe = {"tokenizer": "bytes", "samples_per_step": 1, "sources": {"s": source}}
    Path("recipe.json").write_text(json.dumps(recipe))
    result = CliRunner().invoke(app, [words[0], "recipe.json", *words[1:]])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("field", "record", "lines", "share"),
    [
        (
            PAIR,
            {"prompt": "abc", "chosen": "de", "rejected": "f"},
            {"chosen": "abc«de<|endoftext|>»", "rejected": "abc«f<|endoftext|>»"},
            5 / 11,
        ),
        (
            TRANSLATION,
            {"source": "abcde", "target": "f"},
            {"source": "abcde<|endoftext|>", "target": "«f<|endoftext|>»"},
            2 / 8,
        ),
    ],
)
def test_the_commands_know_both_sequences(field, record, lines, share):
    show = "show", "--step", "0", "--max-tokens", "64"
    printed = command(field, record, *show)
    assert all(f"    {name}: {line}\n" in printed for name, line in lines.items())
    [sample] = json.loads(command(field, record, *show, "--json"))["samples"]
    assert {name: part["marked"] for name, part in sample["parts"].items()} == lines
    trained = [sample["text"][start:stop] for start, stop in sample["trained"]]
    assert trained == [line.partition("«")[2][:-1] for line in lines.values() if "«" in line]
    assert f"{share * 100:.0f}" in command(field, record, "index")
    assert sf.forecast(sf.Recipe.load("recipe.json"), sf.Layout(64)).sources["s"].trained == share


def test_show_gives_the_label():
    field, record = CLASS | {"classes": ["bad", "good"]}, {"text": "a", "label": "good"}
    assert "label 1 (good)" in command(field, record, "show", "--step", "0")
    printed = command(CLASS, {"text": "a", "label": 0.1}, "show", "--step", "0", "--json")
    assert json.loads(printed)["samples"][0]["label"] == 0.1
