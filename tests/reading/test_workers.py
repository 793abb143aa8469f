import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pytest
from reading.reading_kit import data_of, write_megatron

import stepfeed as sf
from stepfeed.errors import SettingError, WorkerError
from stepfeed.feed import process

LAYOUT = sf.Layout(16, packed=True)
ROWS = [list(range(row, row + 1 + row % 7)) for row in range(60)]


class Calling:
    """A dataset whose sample is what a function makes of the row and the seed."""

    def __init__(self, function, length=24):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, row, seed):
        return self.function(row, seed)


def feed_of(data, layout=LAYOUT, recipe=(), **options):
    recipe = {"samples_per_step": 4, "shuffle": False, **dict(recipe)}
    return sf.Feed(sf.Recipe(sources={"s": data}, **recipe), layout, **options)


def samples_of(feed):
    return sorted(
        sample for step in feed for b in step.batches if not b.filler for sample in b.data
    )


def running():
    everything = [*threading.enumerate(), *multiprocessing.active_children()]
    return [each for each in everything if each.name == "stepfeed-worker"]


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    yield
    assert running() == []


@pytest.mark.parametrize("kind", ["compiled", "python", "collate", "log"])
def test_workers_do_not_change_the_steps(tmp_path, kind):
    data = ROWS if kind == "python" else write_megatron(tmp_path / "a", ROWS)
    if kind == "log":
        data = sf.EpisodeLog(tmp_path / "log")
        data.append({"x": np.arange(60.0)})
        data.finish()
    collate = (lambda samples: samples[::-1]) if kind in ("collate", "log") else None

    def run(workers):
        feed = feed_of(
            data, recipe={"shuffle": True, "steps": 40}, collate=collate, workers=workers
        )
        return [data_of(step) for step in feed]

    assert run(3) == run(0)


def test_arrays_of_any_size_and_order_come_back_whole_and_writable():
    def collate(samples):
        grid = np.arange(600_000.0).reshape(200, -1)
        return [grid, grid.T, grid[::2, 5], grid[:0], np.array(3), np.array(["a", None])]

    [step] = feed_of([0.5], collate=collate, workers=1)
    for received, sent in zip(step.batches[0].data, collate([]), strict=True):
        assert np.array_equal(received, sent)
        assert received.flags.writeable


def test_a_row_of_a_tensor_comes_back_without_the_rest():
    import torch

    [step] = feed_of([torch.arange(4000.0).reshape(-1, 2)[3]], collate=list, workers=1)
    [row] = step.batches[0].data
    assert (row.tolist(), row.untyped_storage().nbytes()) == ([6, 7], 8)


def test_compiled_reading_needs_no_process(tmp_path):
    for _ in feed_of(write_megatron(tmp_path / "a", ROWS), workers=2):
        assert [type(worker) for worker in running()] == [threading.Thread] * 2


def test_workers_run_python_side_by_side():
    meeting = multiprocessing.get_context("fork").Barrier(3)

    def collate(samples):
        meeting.wait(timeout=60)
        return os.getpid()

    pids = {step.batches[0].data for step in feed_of([0.5] * 12, collate=collate, workers=3)}
    assert len(pids - {os.getpid()}) == 3


def test_a_slow_sample_does_not_change_the_order():
    data = Calling(lambda row, seed: time.sleep(0.2 * (row == 5)) or row)
    assert [row for step in feed_of(data, workers=3) for row in step.batches[0].data] == [
        *range(24)
    ]


def test_reading_ahead_is_bounded():
    loaded = multiprocessing.get_context("fork").RawArray("b", 1000)

    def load(row, seed):
        loaded[row] = 1
        return row

    for _ in islice(feed_of(Calling(load, 1000), workers=2), 1):
        while sum(loaded) <= 4:  # it does run ahead
            time.sleep(0.01)
        time.sleep(0.2)
        assert sum(loaded) <= 4 * (1 + 2 * 2)


def test_a_seek_drops_what_was_read_ahead():
    feed, seen = feed_of(Calling(lambda row, seed: row), workers=2), []
    for step in feed:
        seen.append(step.batches[0].data[0])
        if len(seen) == 2:
            feed.seek(5)
    assert seen == [0, 4, 20]


def test_a_seed_belongs_to_a_sample_and_an_epoch():
    data = sf.Source(Calling(lambda row, seed: (row, seed)), epochs=2)
    expected = samples_of(feed_of(data))
    assert len({seed for _, seed in expected}) == 48
    assert all(0 <= seed < 2**32 for _, seed in expected)
    other_way = {"recipe": {"shuffle": True, "samples_per_step": 7}, "dp_size": 2, "workers": 2}
    ranks = [feed_of(data, sf.Layout(2), dp_rank=rank, **other_way) for rank in range(2)]
    assert sorted(samples_of(ranks[0]) + samples_of(ranks[1])) == expected
    assert set(samples_of(feed_of(data, recipe={"seed": 1}))).isdisjoint(expected)

    def collate(samples, seeds):
        return [(row, seed) for (row, _), seed in zip(samples, seeds, strict=True)]

    assert samples_of(feed_of(data, collate=collate)) == expected


def test_seeds_stay_the_same_in_every_release():
    assert samples_of(feed_of(Calling(lambda row, seed: (row, seed), 2))) == [
        (0, 2208086138),
        (1, 2927785221),
    ]


def test_workers_do_not_repeat_each_others_random_numbers():
    data = Calling(lambda row, seed: np.random.random())
    drawn = samples_of(feed_of(data, workers=3))
    assert len(set(drawn)) == 24
    assert samples_of(feed_of(data, workers=1)) == drawn


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_at_its_step_with_the_name_of_its_sample(workers):
    feed, done = feed_of(Calling(lambda row, seed: 1 / (row - 9)), workers=workers), []
    with pytest.raises(WorkerError, match="source 's', row 9 failed with ZeroDivision") as caught:
        done.extend(step.index for step in feed)
    assert done == [0, 1]
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert not workers or "1 / (row - 9)" in caught.value.__notes__[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_culprit_is_found_in_a_store_that_reads_many_rows_at_once(workers):
    class Failing:
        sizes, fingerprint = np.ones(8, int), "failing"

        def __len__(self):
            return 8

        def read(self, rows):
            return [1 / (row - 6) for row in rows.tolist()]

    with pytest.raises(WorkerError, match="reading source 's', row 6 failed"):
        list(feed_of(Failing(), workers=workers))


class AwkwardError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")  # so it cannot be unpickled


class Unloadable:
    """Not an exception, since importing Dask makes those loadable."""

    def __reduce__(self):
        return int, ("no number",)


def fail(samples):
    raise AwkwardError("very", "awkward")


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (fail, "collating source 's', row 0, row 1 failed with AwkwardError: very awkward"),
        (lambda samples: threading.Lock(), "handing over the data of source 's', row 0, row 1"),
        (lambda samples: Unloadable(), "receiving the data of source 's', row 0, row 1"),
        (lambda samples: os.kill(os.getpid(), signal.SIGRTMIN + 1), r"killed by signal \d+ while"),
        (
            lambda samples: os._exit(3),
            "exited with code 3 while preparing source 's', row 0, row 1",
        ),
    ],
)
def test_a_failing_collate_names_its_samples(collate, message):
    with pytest.raises(WorkerError, match=message):
        list(feed_of([0.5, 0.5], collate=collate, workers=1))


def test_a_death_names_the_sample_that_was_being_read():
    def load(row, seed):
        return os.kill(os.getpid(), signal.SIGKILL) if row == 9 else row

    done = []
    with pytest.raises(WorkerError, match=r"killed by SIGKILL while reading source 's', row 9\b"):
        done.extend(step.index for step in feed_of(Calling(load), workers=2))
    assert done == [0, 1]


def stuck(row, seed):
    return time.sleep(600 * (row >= 4)) or row


@pytest.mark.parametrize("ending", ["close", "exception", "forgotten"])
def test_stuck_workers_are_stopped(ending):
    feed = feed_of(Calling(stuck), workers=2)
    steps = iter(feed)
    next(steps)
    assert len(running()) == 4
    if ending == "close":
        feed.close()
    elif ending == "exception":
        with pytest.raises(KeyError):
            steps.throw(KeyError)
    else:
        del feed, steps
        gc.collect()
    assert running() == []


TRAINER = """
import time, stepfeed as sf
recipe = sf.Recipe(sources={"s": [0.0, 600.0, 600.0]}, samples_per_step=1, shuffle=False)
for step in sf.Feed(recipe, collate=lambda samples: time.sleep(samples[0]), workers=2):
    print("started", flush=True)
"""


@pytest.mark.parametrize("ending", ["ctrl-c", "killed"])
def test_workers_end_with_their_trainer(ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", TRAINER]
    with subprocess.Popen(command, process_group=0, **pipes) as trainer:
        assert trainer.stdout.readline() == "started\n"
        assert len(psutil.Process(trainer.pid).children()) == 2
        if ending == "ctrl-c":
            os.killpg(trainer.pid, signal.SIGINT)
        else:
            trainer.kill()
        _, errors = trainer.communicate(timeout=60)  # the workers hold the pipes too
    assert errors.count("Traceback") == (ending == "ctrl-c")


def test_where_there_is_no_fork_workers_are_spawned(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "START_METHOD", "spawn")
    data = write_megatron(tmp_path / "a", ROWS)
    spawned, alone = (feed_of(data, collate=list, workers=workers) for workers in (1, 0))
    assert list(map(data_of, spawned)) == list(map(data_of, alone))
    with pytest.raises(SettingError, match="can be pickled"):
        list(feed_of(data, collate=lambda samples: samples, workers=1))
