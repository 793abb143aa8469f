"""Checking a mask takes one command, and a source with few targets is warned of."""

import io
import json
import sys

import pytest
from chats.chat_kit import SIMPLE, in_file, opened, recipe_of, saved, turn
from typer.testing import CliRunner

import stepfeed as sf
from stepfeed.cli.app import app
from stepfeed.cli.listing import print_step


@pytest.fixture
def run(tmp_path):
    file = in_file([{"messages": [turn("user", "é" * 200), turn("assistant", "Oui, à\nSète")]}])
    recipe = {"sources": {"s": str(file)}, "tokenizer": str(saved(SIMPLE)), "samples_per_step": 1}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    return lambda command, *more: CliRunner().invoke(app, [command, "recipe.json", *more]).stdout


def test_show_marks_what_is_trained(run, monkeypatch):
    assert "é<end><assistant>«Oui, à\\nSète<end>»\n" in run("show", "--step", "0")
    assert "«Oui, à\n    Sète<end>»\n" in run("show", "--step", "0", "--full")
    [sample] = (step := json.loads(run("show", "--step", "0", "--json")))["samples"]
    [(start, stop)] = sample["trained"]
    assert (sample["text"][start:stop], sample["targets"]) == ("Oui, à\nSète<end>", 14)
    assert sample["marked"].endswith("<assistant>«Oui, à\nSète<end>»")

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    print_step(step, full=False)
    assert "<assistant>\x1b[1;32mOui, à\\nSète<end>\x1b[0m" in terminal.getvalue()


def test_index_and_the_forecast_give_the_share(run):
    share = 14 / (6 + 400 + 1 + 11 + 14)
    assert f"{share:.1%}" in run("index")
    assert f"{share:.1%}" in run("plan")
    assert json.loads(run("plan", "--json"))["sources"]["s"]["trained"] == pytest.approx(share)


@pytest.mark.parametrize(
    ("prompt", "cut", "words"),
    [
        (20, {"max_length": 10, "oversize": "truncate"}, "loses 100% of its targets"),
        (20, {"max_length": 22, "oversize": "truncate"}, "loses 50% of its targets"),
        (20, {"max_length": 15, "oversize": "split"}, "no targets in 50% of its samples"),
        (996, {}, "few targets, 0.40% of its tokens"),
    ],
)
def test_few_targets_are_warned_of(prompt, cut, words, caplog):
    recipe = recipe_of([{"prompt": "a" * prompt, "completion": "bcd"}], "bytes", cut)
    assert any(words in warning for warning in sf.forecast(recipe).warnings)
    assert words in caplog.text


def test_tokens_with_no_labels_are_warned_of_and_cut_documents_are_not():
    [warning] = opened([{"input_ids": [1, 2], "labels": [-100, -100]}], None).checks.warnings
    assert "no targets in 100%" in warning
    cut = {"max_length": 2, "oversize": "truncate"}
    [warning] = opened(
        [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}], None, cut
    ).checks.warnings
    assert "loses 100% of its targets" in warning
    plain = opened(["a" * 99], "bytes", {"max_length": 9, "oversize": "truncate"})
    assert plain.checks.warnings == []
