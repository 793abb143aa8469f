"""Other ways to get shuffled, blended, packed rows with labels and positions.

Each is an endless generator of the number of real tokens in each row that it makes.
"""

import numpy as np
from feed_corpus import MEAN_LENGTHS, ROW


def odds_for(weights):
    """The peers blend by samples, so these odds give the sources their tokens on average."""
    odds = np.divide(list(weights), list(MEAN_LENGTHS.values()))
    return odds / odds.sum()


ODDS = odds_for([1, 1, 1])


class MappedSource:
    def __init__(self, shards):
        self.files = [np.memmap(f"{prefix}.bin", np.uint16, "r") for prefix in shards]
        parts = [
            np.stack([np.full(len(n), k), np.cumsum(n) - n, np.cumsum(n)], axis=1)
            for k, n in enumerate(shards.values())
        ]
        self.places = np.concatenate(parts)

    def __len__(self):
        return len(self.places)

    def __getitem__(self, row):
        file, begin, end = self.places[row].tolist()
        return {"input_ids": np.asarray(self.files[file][begin:end])}


def pack(samples, row=ROW):
    """Fill one row after another, in the order given."""
    counting, used = np.arange(row), 0
    ids, positions = np.zeros((2, row), np.int64)
    for sample in samples:
        end = used + len(sample)
        if end > row:
            yield with_labels(ids, positions, used)
            ids, positions = np.zeros((2, row), np.int64)
            used, end = 0, len(sample)
        ids[used:end] = sample
        positions[used:end] = counting[: end - used]
        used = end


def with_labels(ids, positions, tokens):
    np.where(positions == 0, -100, ids)
    return tokens


def memmap_loop(corpus, view=np.asanyarray):
    """Its order is drawn in advance, outside the timing. `view` is applied to each `np.memmap`."""
    rng, files, places = np.random.default_rng(0), [], []
    turns = rng.choice(3, 2**20, p=odds_for(corpus.weights.values()))
    order = np.empty((len(turns), 3), np.int64)
    for number, shards in enumerate(corpus.lengths.values()):
        source = MappedSource(shards)
        places = source.places[np.resize(rng.permutation(len(source)), np.sum(turns == number))]
        order[turns == number] = places + np.array([len(files), 0, 0])
        files += map(view, source.files)

    def samples():
        while True:
            for block in np.split(order, 256):
                for file, begin, end in block.tolist():
                    yield files[file][begin:end]

    return pack(samples(), corpus.row)


def grain_pipeline(corpus, packer, threads):
    import grain

    sources = [
        grain.MapDataset.source(MappedSource(shards)).shuffle(seed=0).repeat()
        for shards in corpus.lengths.values()
    ]
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=500 * bool(threads))
    samples = grain.MapDataset.mix(sources, ODDS.tolist()).to_iter_dataset(options)
    if packer == "a plain loop":
        yield from pack(sample["input_ids"] for sample in samples)
    bins = {} if packer == "ConcatThenSplit" else {"num_packing_bins": 16}
    packing = getattr(grain.experimental, f"{packer}IterDataset")
    for row in packing(samples, length_struct={"input_ids": ROW}, **bins):
        tokens = np.count_nonzero(row["input_ids_segment_ids"])
        yield with_labels(row["input_ids"], row["input_ids_positions"], tokens)


def datasets_pipeline(folders):
    import datasets

    sources = [datasets.load_from_disk(path).shuffle(seed=0) for path in folders.values()]
    blend = datasets.interleave_datasets(sources, ODDS.tolist(), seed=0).with_format("arrow")

    def samples():
        while True:
            for batch in blend.iter(1000):  # far quicker than a row at a time
                lists = batch["input_ids"].combine_chunks()
                yield from np.split(lists.flatten().to_numpy(), lists.offsets.to_numpy()[1:-1])

    return pack(samples())
