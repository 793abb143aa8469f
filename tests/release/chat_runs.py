"""Runs on chats and special tokens. As a program, it stores what the first release makes of them.

It has to run on the release's code, never on today's. From the repository's root:

    git worktree add /tmp/release-1 5c9ed84
    PYTHONPATH=/tmp/release-1/src:tests .venv/bin/python -m release.chat_runs
"""

import json
import shutil
from pathlib import Path

import tokenizers

import stepfeed as sf

STORED = Path(__file__).parents[1] / "stored/release-1-chats"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONFIG = {
    "eos_token": "<end>",
    "chat_template": [{"name": name, "template": TEMPLATE} for name in ("default", "tool_use")],
    "added_tokens_decoder": {"30": {"content": "<late>", "special": True}},
}
ASK, REPLY = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}
CHATS, TEXTS = [{"messages": [ASK, REPLY]}] * 3, [{"text": "tide"}] * 3

# Each run's records, and words of the cause if its samples have changed.
RUNS = {
    "chats": ([*CHATS, {"messages": [ASK, REPLY | {"weight": 1}] * 3}], None),
    "reasoning": ([*CHATS, {"messages": [ASK, REPLY | {"thinking": "hm"}]}], None),
    "texts": (TEXTS, None),
    "pairs": ([{"prompt": "hi", "completion": "yo"}] * 3, None),
    "weights": ([*CHATS, {"messages": [ASK, REPLY | {"weight": 0}, ASK, REPLY]}], "its chats"),
    "system": ([*CHATS, CHATS[0] | {"system": "be"}], "its chats"),
    "doubled": ([*TEXTS, {"text": "tide<end>"}], "no longer doubled"),
    "late": ([*TEXTS, {"text": "a<late>b"}], "no longer split"),
    "truncated": ([*TEXTS, {"text": "high water"}], "closing token"),
}


def recipe_of(name, folder):
    return sf.Recipe(
        sources={"s": folder / f"{name}.jsonl"},
        tokenizer=folder / "tokenizer",
        cache=folder / "cache",
        samples_per_step=1,
        shuffle=False,
        **({"max_length": 6, "oversize": "truncate"} if name == "truncated" else {}),
    )


def rows_of(steps):
    batches = (step.batches[0].data for step in steps)
    return [[data[key][0].tolist() for key in ("input_ids", "labels")] for data in batches]


def main():
    if "chat_template" in sf.Recipe.model_fields:
        raise SystemExit("this is not the first release: see this file's docstring")
    shutil.rmtree(STORED, ignore_errors=True)
    (STORED / "tokenizer").mkdir(parents=True)
    letters = {letter: n for n, letter in enumerate("abcdefghijklmnopqrstuvwxyz:<>")}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    made.add_special_tokens(["<end>"])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", None, [("<end>", 29)]
    )
    (STORED / "tokenizer/tokenizer.json").write_text(made.to_str())
    (STORED / "tokenizer/tokenizer_config.json").write_text(json.dumps(CONFIG))
    runs = {}
    for name, (records, _) in RUNS.items():
        (STORED / f"{name}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
        first, *rest = sf.Feed(recipe_of(name, STORED))
        runs[name] = {"state": first.state, "rest": rows_of(rest)}
    (STORED / "runs.json").write_text(json.dumps(runs) + "\n")
    (STORED / ".gitattributes").write_text("* -text\n")
    for folder in (STORED / "cache").iterdir():
        if folder.name != "shards":
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
