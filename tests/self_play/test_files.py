"""TFRecord and .npz files that are all there."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from feeds import assert_resumes_at_every_step
from self_play.game_files import (
    COMPRESS,
    SUFFIXES,
    content,
    example,
    framed,
    katago_file,
    moves_in,
    moves_of,
    samples_of,
    save,
    whole,
)
from tfrecord.reader import tfrecord_loader
from tfrecord.writer import TFRecordWriter

import stepfeed as sf
from stepfeed.formats.row_files import copies


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("name", ["a{}", "train-00000-of-00001"])
def test_another_writer_s_records_read_as_its_own_reader_reads_them(tmp_path, suffix, name):
    dice, writer = np.random.default_rng(0), TFRecordWriter(plain := str(tmp_path / "plain"))
    for number in range(60):
        writer.write(
            {
                "image": (dice.bytes(int(dice.choice([1, 300, 70_000]))), "byte"),
                "x": (b"not Minigo's", "byte"),
                "label": (int(dice.integers(-(2**63), 2**63)), "int"),
                "boxes": (dice.random(1 + number % 4).tolist(), "float"),
                "tags": ([b"a", b"bb"][: 1 + number % 2], "byte"),
            }
        )
    writer.close()
    path = save(tmp_path / name.format(suffix), COMPRESS[suffix](Path(plain).read_bytes()))
    for ours, theirs in zip(samples_of(path), tfrecord_loader(plain, None), strict=True):
        assert ours.keys() == theirs.keys()
        assert (ours["image"], ours["x"]) == (theirs["image"], theirs["x"])
        assert (ours["label"].shape, ours["label"]) == ((), theirs["label"][0])
        assert ours["boxes"].tolist() == theirs["boxes"].tolist()  # a list even if it has one value
        assert ours["tags"] == np.atleast_1d(theirs["tags"]).tolist()


def test_minigo_s_moves_are_stacked_as_they_are_from_bigtable(tmp_path):
    save(tmp_path / "1539522000-8x7lb.tfrecord.zz", content(0, 4))
    [step] = sf.Feed(sf.Recipe(sources={"games": tmp_path}, samples_per_step=4))
    found = {name: (each.dtype, each.shape) for name, each in step.batches[0].data.items()}
    assert (found["x"], found["pi"]) == (("uint8", (4, 153)), ("float32", (4, 10)))
    assert (found["outcome"], step.targets) == (("float32", (4,)), 4)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed, None])
def test_an_npz_gives_the_rows_of_every_array(tmp_path, write):
    arrays = {
        "planes": np.asfortranarray(np.arange(60, dtype="uint8").reshape(5, 3, 4)),
        "value": np.linspace(0, 1, 5).astype(">f4"),
        "won": np.arange(5) % 2 == 0,
        "name": np.array(["a", "é", "", "long one", "z"]),
    }
    path = tmp_path / "a.npz"
    write(path, **arrays, komi=7.5) if write else save(path, katago_file(**arrays, komi=7.5))
    samples = samples_of(path)
    for name, array in arrays.items():
        assert np.array_equal([sample[name] for sample in samples], array)
    assert [sample["komi"] for sample in samples] == [7.5] * 5
    assert (samples[0]["value"].dtype, type(samples[0]["name"])) == (np.float32, str)
    assert samples[0]["planes"].flags.writeable


class Loud:
    def __reduce__(self):
        return print, ("unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([Loud()])}, "'x' cannot be read .*never unpickled"),
        ({"x": np.zeros(3), "y": np.zeros(4)}, "'x' has 3 rows and 'y' has 4 rows"),
        ({"x": np.zeros(3, "M8[s]")}, "'x' has the type datetime64"),
    ],
)
def test_an_npz_that_is_not_rows_of_numbers_is_refused(tmp_path, capfd, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(sf.StepfeedError, match=f"a.npz.*{message}"):
        samples_of(tmp_path)
    assert not capfd.readouterr().out


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_flipped_bit_gives_another_sample(tmp_path, suffix):
    good = content(0, 2, suffix)
    for at in range(0, len(good), 11):
        path = save(tmp_path / f"{at}{suffix}", good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        try:
            found = moves_of(samples_of(path))  # it may have hit a date or a comment
        except sf.StepfeedError as error:
            found = path.name in str(error) and whole(0, moves=2)
        assert found == whole(0, moves=2)


def test_a_bad_record_is_named_or_counted(tmp_path):
    data = bytearray(content(0, 3, ".tfrecord"))
    data[len(data) // 2] ^= 1
    save(tmp_path / "a.tfrecord.zz", zlib.compress(data))
    with pytest.raises(sf.StepfeedError, match=r"a.tfrecord.zz, item 1: .*CRC.*bad_records"):
        samples_of(tmp_path)
    save(tmp_path / "b.tfrecord.zz", content(1, 3)[:-1])
    source = sf.Source(tmp_path, bad_records="skip")
    [step] = sf.Feed(sf.Recipe(sources={"s": source}, samples_per_step=2), collate=moves_of)
    assert (sorted(moves_in(step)), step.metrics["bad_records/s"]) == ([(0, 0), (0, 2)], 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (framed(TFRecordWriter.serialize_tf_sequence_example({}, {"a": ([[1]], "int")})), "Seque"),
        (framed(b"\xff\xff"), "not a tf.Example"),
        (b"a line of text, and another\n", "is not a TFRecord file"),
        (content(0, 2, ".tfrecord")[:-3], "cut short"),
        (b"", "no records"),
    ],
    ids=range(5),
)
def test_other_content_is_refused(tmp_path, data, message):
    with pytest.raises(sf.StepfeedError, match=message):
        samples_of(save(tmp_path / "a.tfrecord", data))


def batches(data, **settings):
    recipe = sf.Recipe(sources={"s": data}, tokens_per_step=12, **settings)
    return [
        (s.targets, {k: v.tolist() for k, v in s.batches[0].data.items()}) for s in sf.Feed(recipe)
    ]


def test_tokens_and_text_give_the_steps_that_jsonl_gives(tmp_path):
    def jsonl(name, records):
        return save(tmp_path / name, "\n".join(map(json.dumps, records)).encode())

    rows = [{"input_ids": [5], "loss_mask": [1]}, {"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}]
    records = b"".join(example(**{k: (v, "int") for k, v in row.items()}) for row in rows)
    assert batches(save(tmp_path / "a.tfrecord", records)) == batches(jsonl("a.jsonl", rows))

    padded = {"input_ids": [[1, 2, 3], [4, 5, 0]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}
    np.savez(tmp_path / "b.npz", **padded)
    rows = [{name: each[row] for name, each in padded.items()} for row in range(2)]
    assert batches(tmp_path / "b.npz") == batches(jsonl("b.jsonl", rows))

    texts = ["héllo", "you"]
    path = save(
        tmp_path / "c.tfrecord", b"".join(example(text=(t.encode(), "byte")) for t in texts)
    )
    same = jsonl("c.jsonl", [{"text": text} for text in texts])
    assert batches(path, tokenizer="bytes") == batches(same, tokenizer="bytes")


def by_file(data, **window):
    source = sf.Source(data, episode="file", window=sf.Window(**window))
    return sf.Recipe(sources={"games": source}, tokens_per_step=100)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_file_is_an_episode(tmp_path, workers):
    for game, suffix in enumerate(SUFFIXES):
        save(tmp_path / f"hour-{game // 2}/{game}{suffix}", content(game, 3, suffix), age=game)
    save(tmp_path / "hour-0/no-moves.tfrecord.zz", content(9, 0))
    save(tmp_path / "hour-0/game.sgf", b"(;GM[1])")
    save(tmp_path / "hour-1/9.npz.tmp", content(9, 3, ".npz"))
    feed = sf.Feed(by_file(tmp_path, episodes=2, stride=1), collate=moves_of, workers=workers)
    assert [sorted(moves_in(step)) for step in feed] == [whole(0, 1), whole(1, 2), whole(2, 3)]


@pytest.mark.parametrize("field", ["input_ids", "other"])
def test_so_is_each_indexed_file(tmp_path, field):
    for game, moves in enumerate([2, 0, 1, 3]):
        save(tmp_path / f"{game}.jsonl", b'{"%s": [1, 2]}\n' % field.encode() * moves)
    source = by_file(tmp_path, episodes=1).sources["games"]
    source = source if field == "input_ids" else source.replace(field=None)
    recipe = sf.Recipe(sources={"games": source}, tokens_per_step=100)
    rows = [sorted(step.samples.rows.tolist()) for step in sf.Feed(recipe)]
    assert rows == [[0, 1], [2], [3, 4, 5]]
    assert_resumes_at_every_step(recipe)


def test_other_data_has_no_files_to_be_episodes(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    for data in ([[1, 2]], tmp_path / "a.npy", sf.EpisodeLog(tmp_path / "log").path):
        with pytest.raises(sf.StepfeedError, match="`episode` does not apply"):
            sf.Feed(by_file(data, episodes=1))


def test_a_state_survives_a_move_and_a_lost_cache_but_no_edit(tmp_path):
    for game in range(3):
        save(tmp_path / f"a/{game}.tfrecord.zz", content(game, 3))
    recipe = by_file(tmp_path / "a", episodes=1).replace(cache=tmp_path / "cache")
    first, *rest = sf.Feed(recipe, collate=moves_of)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    moved = by_file(tmp_path / "b", episodes=1).replace(cache=tmp_path / "cache")
    feed = sf.Feed(moved, collate=moves_of)
    feed.load_state_dict(first.state)
    gone, *damaged = (tmp_path / "cache").rglob("*.pack")
    gone.unlink()
    for pack in damaged:
        pack.write_bytes(bytes(20) + pack.read_bytes()[20:])
    assert list(map(moves_in, feed)) == list(map(moves_in, rest))
    save(tmp_path / "b/2.tfrecord.zz", content(7, 3))
    with pytest.raises(sf.StepfeedError, match="other data"):
        sf.Feed(moved).load_state_dict(first.state)


def test_many_files_are_copied_by_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_BYTES_WORTH_PROCESSES", 1)
    for game in range(3):
        save(tmp_path / f"{game}.npz", content(game, 3, ".npz"))
    assert moves_of(samples_of(tmp_path)) == whole(0, 1, 2)
