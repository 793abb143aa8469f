"""A metadataset as `data`."""

import json
from collections import Counter

import pytest
from energon.energon_kit import (
    keys_of,
    metadataset,
    named,
    prepared,
    recipe_of,
    samples_of,
    write_yaml,
)
from feeds import assert_resumes_at_every_step

import stepfeed as sf
from stepfeed.errors import DataError, SettingError
from stepfeed.recipe.tree import leaves


@pytest.fixture
def root(tmp_path):
    for name in "abc":
        prepared(tmp_path / name, subflavors={"set": name, "level": "own"})
    return tmp_path


@pytest.fixture
def nested(root):
    inner = [{"path": "../b", "weight": 30, "subflavors": {"level": "inner", "x": 1}}]
    inner += [{"path": "../c/", "weight": 10, "split_part": "val"}]
    metadataset(root / "more/inner.yaml", train={"blend": inner})
    outer = [{"path": "a"}, {"path": "more/inner.yaml", "weight": 4, "subflavors": {"level": "up"}}]
    return metadataset(root / "mix.yaml", train={"blend": outer}, val={"path": "a"})


def counts_of(recipe):
    return Counter(sample["__key__"][0] for sample in samples_of(recipe))


def size_by_set(sample):
    return {"a": 1, "b": 7, "c": 30}[sample["__key__"][0]]


def test_it_is_a_group_whose_weights_share_out_samples(nested):
    recipe = recipe_of(sf.Source(nested, sizes=size_by_set, weight=3), steps=10)
    assert isinstance(recipe.sources["s"], sf.Group)
    assert recipe.sources["s"].weight == 3
    assert list(leaves(recipe)) == ["s/a", "s/inner/b", "s/inner/c"]
    assert counts_of(recipe) == counts_of(recipe.replace(seed=1)) == {"a": 20, "b": 60, "c": 20}
    assert counts_of(recipe.replace(blend=sf.Blend(by="tokens")))["a"] > 60
    assert sf.forecast(recipe).sources["s/inner/c"].epochs == 2
    assert_resumes_at_every_step(recipe.replace(steps=3))


def test_beside_other_sources_the_measure_must_be_named_if_it_matters(nested, root):
    def recipe(source, **keys):
        sources = {"mix": source, "other": root / "c"}
        return sf.Recipe(sources=sources, samples_per_step=10, steps=10, **keys)

    shares = {"a": 10, "b": 30, "c": 60}
    assert counts_of(recipe(nested)) == shares
    with pytest.raises(SettingError, match=r"blend\.by: is missing.*samples or tokens"):
        recipe(sized := sf.Source(nested, sizes=size_by_set))
    assert counts_of(recipe(sized, blend={"by": "samples"})) == shares


def test_outer_subflavors_win(nested):
    found = {s["__key__"][0]: s["__subflavors__"] for s in samples_of(recipe_of(nested))}
    assert found == {
        "a": {"set": "a", "level": "own"},
        "b": {"set": "b", "level": "up", "x": 1},
        "c": {"set": "c", "level": "up"},
    }


def test_a_recipe_file_passes_its_keys_down(nested, root, monkeypatch):
    sources = {"g": {"sources": {"m": {"data": "mix.yaml", "where": "json.words == 5"}}}}
    path = write_yaml(root / "recipe.yaml", {"samples_per_step": 4, "sources": sources})
    monkeypatch.chdir(root / "more")
    assert counts_of(sf.Recipe.load(path)) == {"a": 6, "b": 6, "c": 2}
    assert keys_of(sf.Source("../mix.yaml", split="val")) == named("a", range(30, 40))
    with pytest.raises(SettingError, match=r"sources\.s\.exclude: goes by row"):
        recipe_of(sf.Source(nested, exclude=[3]))
    with pytest.raises(SettingError, match=r"sources\.s\.extra_sizes: goes by row"):
        recipe_of(sf.Source(nested, extra_sizes={"patches": [1] * 30}))


def test_repetitions_multiply_and_the_members_end_together(root):
    inner = [{"path": "b", "repetitions": 3}, {"path": "c", "repetitions": 0.25}]
    metadataset(root / "inner.yaml", train={"blend_epochized": inner})
    outer = [{"path": "a", "split_part": "val"}, {"path": "inner.yaml", "repetitions": 2}]
    outer += [{"path": "a", "repetitions": 0}]
    path = metadataset(root / "mix.yaml", train={"blend_epochized": outer})
    epoch = {"a": 10, "b": 180, "c": 15}
    assert counts_of(recipe_of(path)) == epoch
    twice = {name: 2 * count for name, count in epoch.items()}
    assert counts_of(recipe_of(sf.Source(path, epochs=2))) == twice
    assert counts_of(recipe_of(path, steps=41)) == twice
    assert counts_of(recipe_of(path, steps=1, samples_per_step=41)) == {"a": 2, "b": 36, "c": 3}
    held = [s["__key__"] for s in samples_of(recipe_of(path, holdout=0.3).held_out())]
    assert len(held) == len(set(held)) > 0


def test_subsets_nest_and_count_excluded_samples(root):
    prepared(root / "d", ["parts/00.tar/d{01,06}"])
    inner = [{"path": "d", "subset": {"range": [4, 24]}}]
    inner += [{"path": "a", "subset": {"range": ["50%", "100%"]}}]
    inner += [{"path": "b", "subset": {"range": [26, "end"]}}]
    path = metadataset(
        root / "mix.yaml", train={"blend": inner, "subset": {"range": ["0%", "50%"]}}
    )
    expected = named("a", range(15, 22)) + named("b", [26, 27]) + named("d", [4, 5, *range(7, 14)])
    assert keys_of(path) == expected
    sizes = [
        s.sizes.sum()
        for s in (step.samples for step in sf.Feed(recipe_of(sf.Source(path, sizes="json.words"))))
    ]
    assert sum(sizes) == sum(1 + int(key[1:]) % 5 for key in expected)
    metadataset(path, train={"path": "a", "subset": {"range": [0, 31]}})
    with pytest.raises(DataError, match="has 30 samples, but its `subset` reaches to 31"):
        keys_of(path)


def test_version_1_other_configs_and_jsonl(root):
    write_yaml(root / "a/.nv-meta/few.yaml", {"split_parts": {"train": ["parts/01.tar"]}})
    write_yaml(root / "a/.nv-meta/other.yaml", {"field_map": {"answer": "txt"}})
    entry = {"path": "a", "split_config": "few.yaml", "dataset_config": "other.yaml"}
    content = {"splits": {"train": {"datasets": [entry | {"subflavor": "old"}]}}}
    (path := root / "old.yaml").write_text(json.dumps(content), "utf-8-sig")
    samples = samples_of(recipe_of(path))
    assert sorted(s["answer"] for s in samples) == [b"about a%d" % n for n in range(10, 20)]
    assert samples[0]["__subflavors__"] == {"__subflavor__": "old"}

    (root / "lines.jsonl").write_text("".join(f'{{"text": "{"x" * n}"}}\n' for n in range(1, 5)))
    metadataset(path, train={"path": "lines.jsonl", "subset": {"range": [1, 3]}})
    [step] = sf.Feed(recipe_of(path, tokenizer="bytes"))
    assert step.samples.sizes.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"join": [{"path": "a"}], "joiner": {}}, r"train\.join: joins are not supported"),
        ({"blend": [{"join": []}]}, r"train\.blend\.0\.join: joins are not supported"),
        ({"path": "a", "aux": {"x": "b"}}, r"aux: auxiliary data is not supported"),
        ({"blend": [{"path": "a", "wieght": 2}]}, "did you mean 'weight'"),
        ({"blend": [{"path": "a", "weight": -1}]}, r"blend\.0\.weight: must be"),
        ({"blend": [{"path": "a", "repetitions": 2}]}, "repetitions: does not apply"),
        ({"blend": [{"blend_epochized": [{"path": "a"}]}]}, "cannot be nested"),
        ({"blend": []}, r"train\.blend: "),
        ({"blend": ["a"]}, "must be a mapping"),
        ({}, "needs just one of"),
        ({"path": "nowhere"}, "no prepared folder.*nowhere"),
        ({"path": "msc://store/a"}, "is a URL"),
        ({"path": "a", "subset": {"range": ["60%", "50%"]}}, "subset: must be a rising range"),
        ({"path": "a", "subset": {"range": [0, "50%"]}}, "subset: must be a rising range"),
        ({"blend": [{"path": "a"}], "subset": {"range": [0, 5]}}, "use percentages"),
        ({"path": "mix.yaml", "split_part": "val"}, "has no 'val'"),
        ({"blend": [{"path": "a"}, {"path": "a/../mix.yaml"}]}, "includes itself"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, train, message):
    (tmp_path / "a/.nv-meta").mkdir(parents=True)
    with pytest.raises(SettingError, match=rf"sources\.s: .*mix\.yaml.*{message}"):
        recipe_of(metadataset(tmp_path / "mix.yaml", train=train))


def test_depth_and_size_have_limits(root):
    def chain(levels, copies):
        for level in range(levels):
            entry = {"path": f"{level - 1}.yaml" if level else "a"}
            path = metadataset(root / f"{level}.yaml", train={"blend": [entry] * copies})
        return path

    assert len(keys_of(chain(16, 1))) == 30
    with pytest.raises(SettingError, match="limit of 16 metadatasets"):
        recipe_of(chain(17, 1))
    with pytest.raises(SettingError, match="limit of 10,000 entries"):
        recipe_of(chain(12, 10))
