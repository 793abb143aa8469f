"""Every form in which chats are kept gives the same sample, from any container."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats.chat_kit import FULL, SIMPLE, calling, in_file, marked, opened, saved, turn

from stepfeed.errors import DataError, SettingError

ASK, REPLY = turn("user", "Hi"), turn("assistant", "Yo")
HELLO = "<user>Hi<end><assistant>«Yo<end>»"
ADD = {"name": "add", "arguments": {"a": 1}}
SUM = '<user>Hi<end><assistant>«@add{"a": 1}<end>»<tool>2<end><assistant>«Yo<end>»'


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns], **columns}


def parts(*texts, kind="text", key="text"):
    return [{"type": kind, key: text} for text in texts]


def with_call(message, result="tool"):
    return chat(ASK, message, turn(result, "2"), REPLY)


FORMS = {
    "letter case": (chat(turn("User", "Hi"), turn(" ASSISTANT", "Yo")), HELLO),
    "other names": (chat(turn("human", "Hi"), turn("model", "Yo")), HELLO),
    "parts": (chat(turn("user", parts("H", "i")), turn("assistant", parts("Yo"))), HELLO),
    "parts with values": (chat(ASK, turn("assistant", parts("Yo", key="value"))), HELLO),
    "messages in JSON": ({"messages": json.dumps([ASK, REPLY])}, HELLO),
    "each message in JSON": (chat(json.dumps(ASK), json.dumps(REPLY)), HELLO),
    "developer": (chat(turn("developer", "Be"), ASK, REPLY), f"<system>Be<end>{HELLO}"),
    "arguments": (with_call(calling("add", {"a": 1})), SUM),
    "arguments in a string": (with_call(calling("add", '{"a":1}')), SUM),
    "a flat call": (with_call(turn("assistant", None, tool_calls=[ADD])), SUM),
    "function_call": (with_call(turn("assistant", None, function_call=ADD), "function"), SUM),
    "a call as a part": (
        with_call(turn("assistant", parts(json.dumps(ADD), kind="tool_call", key="value"))),
        SUM,
    ),
    "sharegpt": (
        sharegpt(
            *[("human", "Hi"), ("function_call", json.dumps(ADD))],
            *[("observation", "2"), ("gpt", "Yo")],
            system="Be",
            tools='[{"name": "add"}]',
        ),
        f'{{"name": "add"}}<system>Be<end>{SUM}',
    ),
    "parallel calls": (
        sharegpt(("human", "Hi"), *[("function_call", json.dumps(ADD))] * 2),
        '<user>Hi<end><assistant>«@add{"a": 1}@add{"a": 1}<end>»',
    ),
    "arguments that quote the end": (
        chat(ASK, calling("add", {"a": "<end>"})),
        '<user>Hi<end><assistant>«@add{"a": "<end>"}<end>»',
    ),
    "alpaca": (
        {"instruction": "Add", "input": "1", "output": "2", "history": [["Hi", "Yo"]]},
        f"{HELLO}<user>Add\n\n1<end><assistant>«2<end>»",
    ),
    "a text and a message": ({"prompt": "Hi", "completion": REPLY}, HELLO),
    "messages and a text": (
        {"prompt": [ASK, REPLY, ASK], "completion": "Yo"},
        f"<user>Hi<end><assistant>Yo<end>{HELLO}",
    ),
    **{
        name: (
            chat(ASK, turn("assistant", "Yo", **{name: "Hm"})),
            "<user>Hi<end><assistant>«(Hm)Yo<end>»",
        )
        for name in ("reasoning_content", "reasoning", "thinking")
    },
    **{
        name: (
            chat(ASK, REPLY | {name: off}, ASK, REPLY),
            f"<user>Hi<end><assistant>Yo<end>{HELLO}",
        )
        for name, off in (("weight", 0), ("loss_mask", 0), ("train", False), ("loss_weight", 0.0))
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form(form, caplog):
    record, expected = FORMS[form]
    for data in (in_file([record]), [record]):
        assert marked(opened(data, saved(FULL))) == [expected]
    assert caplog.messages == []


def test_the_container_changes_nothing():
    import datasets
    import pandas as pd

    def tool(key):
        return {"name": key, "parameters": {"properties": {key: {"type": "string"}}}}

    records = [
        chat(ASK, calling(key, {key: "x"}), tools=[tool(key)], system=system)
        | {"chat_template_kwargs": {key: "!"}}
        for key, system in (("a", "Be"), ("b", None))
    ]
    tokenizer = saved("{{ a }}{{ b | default('?') }}" + FULL)
    expected = marked(opened(in_file(records), tokenizer))
    assert expected[0].startswith('!?{"name": "a"')
    assert expected[1].endswith('}}}<user>Hi<end><assistant>«@b{"b": "x"}<end>»')
    pq.write_table(table := pa.Table.from_pylist(records), "a.parquet")
    nested = ("messages", "tools", "chat_template_kwargs")
    flat = pd.DataFrame([row | {key: json.dumps(row[key]) for key in nested} for row in records])
    flat.to_csv("a.csv", index=False)
    frame, dataset = pd.read_parquet("a.parquet"), datasets.Dataset.from_list(records)
    for data in ("a.parquet", "a.csv", table, frame, flat, dataset, in_file(table.to_pylist())):
        assert marked(opened(data, tokenizer)) == expected


def test_a_null_argument_is_kept_where_no_table_put_it():
    [text] = marked(opened([chat(ASK, calling("f", {"a": None}))], saved(FULL)))
    assert text.endswith('«@f{"a": null}<end>»')


def test_a_template_gets_the_forms_that_it_needs():
    as_string = FULL.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert marked(opened([with_call(calling("add", {"a": 1}))], saved(as_string))) == [SUM]
    as_parts = SIMPLE.replace("m.content", "m.content[0].text")
    assert marked(opened([chat(ASK, REPLY)], saved(as_parts))) == [HELLO]
    with_ids = FULL.replace("@", "@{{ c.id[4:] }}")
    assert "«@00000add" in marked(opened([with_call(calling("add", {}))], saved(with_ids)))[0]


def test_a_template_that_looks_into_a_text():
    looks = SIMPLE.replace("m.content", "m.content ~ ('!' if m.content.endswith('i') else '')")
    assert marked(opened([chat(ASK, REPLY)], saved(looks))) == [HELLO.replace("Hi", "Hi!")]


@pytest.mark.parametrize(
    ("record", "template", "reason"),
    [
        (chat(turn("critic", "No"), ASK, REPLY), FULL, "message 0, whose role is 'critic'"),
        (with_call(calling("add", {})), SIMPLE, "a tool call of message 1"),
        (chat(turn("user", parts("a.png", kind="image")), REPLY), FULL, "type 'image'"),
        (chat(ASK, turn("assistant", {"a": 1})), FULL, "not text"),
        (chat(ASK, calling("add", "{a")), FULL, "call to 'add' are not JSON"),
        (chat(ASK, REPLY | {"weight": 0}), FULL, "none of its assistant's messages"),
        (chat(ASK, REPLY | {"weight": "no"}), FULL, "'weight' must be 0 or 1"),
        (chat(ASK, turn("assistant", "\ud83d")), FULL, "surrogate"),
    ],
)
def test_what_would_vanish_is_a_bad_record(record, template, reason):
    records, tokenizer = [chat(ASK, REPLY), record], saved(template)
    with pytest.raises(DataError, match=f"row 1: .*{reason}"):
        opened(records, tokenizer)
    assert opened(records, tokenizer, bad_records="skip").dataset.losses() == {"bad_records": 1}


@pytest.mark.parametrize(
    ("record", "cause", "fix"),
    [
        (chat(ASK, REPLY | {"thinking": "Hm"}), "unrendered_reasoning", "`chat_template`"),
        (chat(ASK, turn("assistant", "<think>Hm</think>Yo")), "unrendered_reasoning", "reasoning"),
        (chat(ASK, REPLY, tools=[{"name": "add"}]), "unrendered_tools", "`chat_template`"),
        (chat(ASK, turn("assistant", "")), "empty_answers", "weight 0"),
        (chat(ASK, REPLY | {"weight": 0.5}), "fractional_weights", "counts as 1"),
        (chat(turn("system", "A"), ASK, REPLY, system="B"), "second_system_prompts", "merge"),
    ],
)
def test_a_lesser_loss_is_counted_and_named_at_every_start(record, cause, fix, caplog):
    strips = SIMPLE.replace("m.content", "m.content.split('</think>')[-1]")
    for _ in range(2):
        caplog.clear()
        source = opened(in_file([record, chat(ASK, REPLY), record]), saved(strips))
        assert source.dataset.losses() == {cause: 2}
        [warning] = caplog.messages
        assert "2 of 3 records" in warning
        assert fix in warning


def test_alpaca_without_a_template_and_with_a_field_that_drops_its_input():
    file = in_file([{"instruction": "Add", "input": "1", "output": "2"}])
    assert marked(opened(file, saved())) == ["Add\n\n1\n\n«2<end>»"]
    source = opened(file, saved(), field={"prompt": "instruction", "completion": "output"})
    assert source.dataset.losses() == {"unused_inputs": 1}


def test_format_strings():
    records = [{"q": "{a}", "meta": {"n": 2}, "a": "b"}, {"q": "x", "meta": {"n": 3}, "a": None}]
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    for data in (records, in_file(records), "a.parquet"):
        texts = marked(opened(data, saved(), field="{{{q}}} {meta.n}{a}"))
        assert texts == ["«{{a}} 2b<end>»", "«{x} 3<end>»"]
        pair = {"prompt": "Q: {q}\n", "completion": "{meta.n}"}
        assert marked(opened(data, saved(), field=pair))[1] == "Q: x\n«3<end>»"
        for pattern in ("{q.__class__}", "{q!r}", "{q.upper}", "{q} {nope}"):
            with pytest.raises(DataError, match="there is no field"):
                opened(data, saved(), field=pattern)
        with pytest.raises(DataError, match="the field 'meta' is"):
            opened(data, saved(), field="{meta}")


def test_named_templates():
    records = [chat(ASK, REPLY), chat(ASK, REPLY, tools=[{"name": "add"}])]
    expected = [HELLO, f'{{"name": "add"}}{HELLO}']
    named = [{"name": "default", "template": SIMPLE}, {"name": "tool_use", "template": FULL}]
    assert marked(opened(records, saved(named))) == expected
    folder = saved(SIMPLE)
    assert marked(opened(records, folder)) == [HELLO] * 2
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(FULL)
    assert marked(opened(records, folder)) == expected
    with pytest.raises(SettingError, match="no default"):
        opened(records, saved(named[1:]))


def test_the_recipes_own_template(tmp_path):
    from stepfeed import Recipe
    from stepfeed.sources.source import open_sources

    (tmp_path / "run").mkdir()
    (path := tmp_path / "run/recipe.yaml").write_text(
        f"{{sources: {{s: ../{in_file([chat(ASK, REPLY)])}}}, tokenizer: {saved(FULL)}, "
        "chat_template: own.jinja, samples_per_step: 1}"
    )
    with pytest.raises(SettingError, match=r"own\.jinja' cannot be read"):
        open_sources(Recipe.load(path))[0]
    for start in "12":
        (tmp_path / "run/own.jinja").write_text(start + SIMPLE)
        assert marked(open_sources(Recipe.load(path))[0]) == [start + HELLO]
