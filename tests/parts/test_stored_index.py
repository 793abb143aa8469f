"""An index of pairs, classes and translations that was stored still opens, and is not rebuilt."""

import shutil
from pathlib import Path

import stepfeed as sf

STORED = Path(__file__).parents[1] / "stored/index/parts"


def test_a_stored_index_of_parts_opens_as_it_is(tmp_path):
    root = shutil.copytree(STORED, tmp_path / "parts")

    def shards():
        return {path: path.stat().st_ino for path in root.glob("cache/shards/*.arrow")}

    before, samples = shards(), {}
    for step in sf.Feed(sf.Recipe.load(root / "recipe.yaml"), collate=list):
        [batch] = step.batches
        samples |= {
            (at.source, at.row): each for at, each in zip(batch.samples, batch.data, strict=True)
        }
    assert [samples["classes", row]["labels"] for row in (0, 1)] == [1, 0]
    pair, words = samples["pairs", 1], samples["words", 1]
    assert pair["chosen"]["labels"].tolist() == [*[-100] * 4, *b"4", 256]
    assert pair["rejected"]["input_ids"].tolist() == [*b"2+2=22", 256]
    assert words["input_ids"].tolist() == [*b"no", 256]
    assert words["labels"].tolist() == [*b"nein", 256]
    assert len(before) == 3
    assert shards() == before
