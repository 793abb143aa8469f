import json

import jsonschema
import pytest
from ruamel.yaml import YAML

import stepfeed as sf
from stepfeed.recipe.schema import recipe_schema

FULL = """\
format: 1
seed: 0
steps: 2e10
tokens_per_step: 65_536
tokenizer: openai-community/gpt2
max_length: 1.0e4
oversize: split
blend: {rule: sampled, alpha: 100}
sources:
  code: {data: corpus/code/*.jsonl.gz, field: content, weight: 0.5}
  books: {data: [a.parquet, b.parquet], weight: 0.3, epochs: 2}
  maths: {data: maths.idx, weight: {type: piecewise, points: {0: 0.2, 1500: 0.6}}}
  chat: {data: chat.jsonl, field: {prompt: q, completion: a}, bad_records: skip}
  games:
    data: bigtable://project/instance/table
    field: null
    window:
      {episodes: {type: growing_window, minimum: 9}, min_episodes: 9, latest: true, journal: j}
  2024: notes.txt
lr: {type: exp, start_lr: 1e-3, stop_lr: 1e-4, decay_steps: 100, decay_rate: 0.9}
"""
TREE = """\
tokens: 1.5T
tokens_per_step: {type: piecewise, unit: tokens, points: {0: 512K, 2B: 4M}}
max_length: 8K
skip_steps: {300: 20, 1.5K: 1}
lr: {type: cosine, unit: tokens, start_lr: 1, stop_lr: 0, warmup_steps: 10B}
sources:
  web:
    weight: 0.6
    temperature: 1
    sources:
      crawl: {data: crawl/*.parquet, window: {episodes: 2M, latest: true, journal: j}}
      old: {sources: {2019: a.jsonl}}
  chat: chat.jsonl
"""
SMALL = "samples_per_step: 4\nsources:\n  a:\n    data: a.jsonl\n"


def load(folder, text, name="recipe.yaml", encoding="utf-8"):
    (folder / name).write_text(text, encoding)
    return sf.Recipe.load(folder / name)


def as_json(text):
    return json.loads(json.dumps(YAML(typ="safe").load(text)))


def test_numbers_are_numbers_and_paths_start_at_the_file(tmp_path):
    recipe = load(tmp_path, FULL)
    assert (recipe.steps, recipe.tokens_per_step, recipe.max_length) == (2 * 10**10, 65536, 10_000)
    assert recipe.lr["stop_lr"] == 1e-4
    assert recipe.tokenizer == "openai-community/gpt2"
    assert recipe.sources["books"].data == [f"{tmp_path}/a.parquet", f"{tmp_path}/b.parquet"]
    assert recipe.sources["2024"].data == f"{tmp_path}/notes.txt"
    games = recipe.sources["games"]
    assert (games.data, games.field) == ("bigtable://project/instance/table", None)
    assert games.window.journal == tmp_path / "j"


def test_a_tree_loads_with_its_counts_written_out(tmp_path):
    recipe = load(tmp_path, TREE)
    assert (recipe.tokens, recipe.max_length) == (1_500_000_000_000, 8000)
    assert recipe.skip_steps == {300: 20, 1500: 1}
    assert recipe.tokens_per_step["points"] == {0: 512_000, 2 * 10**9: 4 * 10**6}
    crawl, old = recipe.sources["web"].sources.values()
    assert (crawl.window.episodes, crawl.window.journal) == (2_000_000, tmp_path / "j")
    assert old == sf.Group({"2019": f"{tmp_path}/a.jsonl"})
    assert sf.Layout("8K") == sf.Layout(8000)
    assert sf.schedules.linear(1, 0, steps="2K", warmup_steps="1K")(1500) == 0.5
    assert load(tmp_path, json.dumps(as_json(TREE)), "r.json").skip_steps == recipe.skip_steps


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_and_windows_files_load_alike(tmp_path, encoding):
    expected = load(tmp_path, SMALL)
    assert load(tmp_path, SMALL.replace("\n", "\r\n"), encoding=encoding) == expected
    assert load(tmp_path, json.dumps(as_json(SMALL), indent="\t"), "r.json", encoding) == expected


def test_a_folder_with_brackets_is_no_glob(tmp_path):
    (folder := tmp_path / "run [1]").mkdir()
    (folder / "a.jsonl").write_text('{"text": "hi"}')
    assert (
        len(sf.Feed(load(folder, SMALL.replace("a.jsonl", "'*.jsonl'") + "tokenizer: bytes"))) == 1
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL + "    wieght: 2", "line 5: sources.a.wieght: unknown key: did you mean 'weight'"),
        (SMALL + "    weight: -1", "line 5: sources.a.weight: must be a finite number"),
        (
            SMALL + "    window:\n      episodes: 5\n      strid: 1",
            "line 7: .*did you mean 'stride'",
        ),
        (SMALL + "    window: {episodes: 5, latest: true}", "line 5: .*journal: is missing"),
        (SMALL + "    epochs: 2\n    window: {episodes: 5}", "line 5: .*does not apply"),
        (SMALL + "step: 5", "line 5: step: unknown key: did you mean 'steps'"),
        (SMALL + "steps: 1.5", "line 5: steps: must be"),
        (SMALL + "tokens: 4m", "line 5: tokens: .*may end in K, M, B or T"),
        (SMALL + "tokens: 1.0005K", "line 5: tokens: must be"),
        (SMALL + "steps: 5\ntokens: 2B", "line 6: tokens: give it or steps, not both"),
        (SMALL + "skip_steps: [300]", "line 5: skip_steps: must map a step"),
        (SMALL + "skip_steps: {-1: 2}", "line 5: skip_steps: '-1' is not a step"),
        (SMALL + "skip_steps:\n  3: 80M", "line 6: skip_steps.3: .*over the limit"),
        (SMALL + "  g:\n    sources:\n      b: {data: b, epoch: 1}", "line 7: sources.g.sources.b"),
        (SMALL + "steps: true", "line 5: steps: must be a number"),
        (SMALL + "oversize: trunc", "line 5: oversize: .*did you mean 'truncate'"),
        (SMALL + "oversize: skip", "line 5: oversize: skip needs a max_length"),
        (SMALL + "tokens_per_step: 9", "line 1: samples_per_step: .*not both"),
        (SMALL + "blend: {alpha: 2}", "line 5: blend.alpha: has no effect"),
        (SMALL + "lr:\n  start_lr: 1\n  decay_rat: 1", "line 7: lr.decay_rat: .*'decay_rate'"),
        (
            SMALL + "steps: 5\nlr: {type: constant, start_lr: 1, warmup_steps: 9}",
            "line 6: lr.warmup",
        ),
        (SMALL + "    weight: {type: cosine, start_lr: 1, stop_lr: 0}", "line 5: .*give `steps`"),
        (SMALL + "  b: ''", "line 5: sources.b.data: is empty"),
        (SMALL + "format: 2", "line 5: format: .*upgrade stepfeed"),
        (SMALL + "  a: b.jsonl", "line 5: not valid YAML: found duplicate key"),
        (SMALL + "  b: *.jsonl", "line 5: .*in quotes"),
        (SMALL + "seed: !!python/object/apply:os.getpid []", "line 5: not valid YAML"),
        ("samples_per_step: 4", "sources: is missing"),
        ("", "a recipe is a mapping"),
    ],
)
def test_errors_give_the_file_line_and_key(tmp_path, text, message):
    with pytest.raises(sf.StepfeedError, match=f"recipe.yaml, .*{message}"):
        load(tmp_path, text)


def test_python_recipes_are_checked_and_frozen():
    with pytest.raises(sf.StepfeedError, match="did you mean 'epochs'"):
        sf.Source([1], epoch=2)
    with pytest.raises(sf.StepfeedError, match="interleave"):
        sf.Source(iter([1]))
    recipe = sf.Recipe(sources={"a": [[1]]}, samples_per_step=1)
    with pytest.raises(ValueError, match="frozen"):
        recipe.seed = 1
    assert (recipe.replace(seed=1).seed, recipe.seed) == (1, 0)
    assert (
        repr(sf.Source([1] * 999, epochs=2)) == "Source(data=[1, 1, 1, 1, 1, 1, ...], epochs=2.0)"
    )


def test_the_schema_takes_good_recipes_and_flags_typos():
    jsonschema.Draft202012Validator.check_schema(recipe_schema())
    validator = jsonschema.Draft202012Validator(recipe_schema())
    validator.validate(as_json(FULL))
    typos = [
        ("weight:", "wieght:"),
        ("split", "spilt"),
        ("decay_rate", "rate"),
        ("0.5", "-1"),
        ("2e10", "many"),
    ]
    assert [validator.is_valid(as_json(FULL.replace(*typo))) for typo in typos] == [False] * 5
    validator.validate(as_json(TREE))
    typos = [("1.5T", "1.5X"), ("temperature", "heat"), ("latest", "last"), ("300: 20", "300: -1")]
    assert [validator.is_valid(as_json(TREE.replace(*typo))) for typo in typos] == [False] * 4
