import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from training.launching import fork_ranks, warm_up


@pytest.fixture(scope="session")
def warm_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warm_up) as process:
        yield process


@pytest.fixture
def on_ranks(warm_process):
    """`on_ranks(3, job, *arguments)` runs a job on 3 gloo ranks, and lists their results."""
    return lambda size, job, *args: warm_process.submit(fork_ranks, size, job, args).result()
