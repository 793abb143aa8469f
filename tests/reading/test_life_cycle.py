"""A feed under Ctrl-C, a fork and the interpreter's exit."""

import gc
import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import stepfeed as sf

PACKAGE = os.fspath(sf.__path__[0])
RECIPE = "sf.Recipe(sources={'s': [[n, n] for n in range(40)]}, samples_per_step=2, shuffle=False)"


def run(script):
    """Return what a script prints, which must end well and write no error."""
    script = f"import stepfeed as sf\nrecipe = {RECIPE}\n{script}"
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", script], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Error" not in done.stderr
    return done.stdout


def test_ctrl_c_at_any_call_never_leaves_the_state_past_the_trainer():
    """Python handles a signal as a function starts or resumes, and as a built-in one returns."""
    recipe = sf.Recipe(sources={"s": [[n, n] for n in range(6)]}, samples_per_step=2)
    expected = [list(step.samples) for step in sf.Feed(recipe)]
    for moment in itertools.count():
        feed, seen, calls = sf.Feed(recipe), [], itertools.count()

        def interrupt(frame, event, _, calls=calls, moment=moment):
            code = frame.f_code  # Python drops an error in a generator that it is collecting
            ours = code.co_filename.startswith(f"{PACKAGE}/feed/") and code.co_name != "<genexpr>"
            if ours and event in ("call", "c_return") and next(calls) == moment:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            try:
                for step in feed:
                    seen += [step]
            finally:
                sys.setprofile(None)
        assert feed.state_dict()["step"] == len(seen)
        rest = list(feed) if len(seen) < len(expected) else []
        assert [list(step.samples) for step in seen + rest] == expected
        if next(calls) <= moment:
            break
    assert moment > 20


@pytest.mark.timeout(method="thread")  # the other method needs this timer
@pytest.mark.parametrize(("workers", "trials"), [(0, 1000), (1, 60)])
def test_a_real_signal_arrives_as_itself_and_leaves_the_state_with_the_trainer(workers, trials):
    recipe = sf.Recipe(sources={"s": [[1, 2]] * 9}, samples_per_step=2, steps=10**9)
    feed, raised = sf.Feed(recipe, workers=workers), []

    def interrupt(*_):
        raised.append(True)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for trial in range(trials):
            steps = iter(feed)
            last = next(steps)
            raised.clear()
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, (trial + 1) / trials / 1000)
                for last in steps:  # noqa: B007
                    assert not raised
            steps.close()
            assert feed.state_dict() == last.state
    finally:
        signal.signal(signal.SIGALRM, previous)


FORKING = """
import os, sys
feed = sf.Feed(recipe, collate={collate}, workers=2)
steps = iter(feed)
next(steps)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
else:
    {first}
print([int(step.samples.rows[0]) for step in steps], flush=True)
"""


@pytest.mark.parametrize("collate", ["None", "list"])
@pytest.mark.parametrize("first", ["pass", "feed.seek(1)"])
def test_a_forked_child_gets_new_workers_and_leaves_its_parents_alone(collate, first):
    printed = run(FORKING.format(collate=collate, first=first))
    assert printed.splitlines() == [str([*range(2, 40, 2)])] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unfinished_iterator_is_quiet_at_exit(workers):
    script = f"""
import os, sys
steps = iter(sf.Feed(recipe, collate=list, workers={workers}))
print(next(steps).index)
os.kept = steps, dict(sys.modules)  # so that it outlives the globals of our modules
"""
    assert run(script) == "0\n"


def test_a_workers_error_can_be_caught_and_collected():
    """Python 3.12 and 3.13 fail to collect a cycle that holds a view of a `BytesIO`."""
    script = """
import gc, os
for collate in [lambda samples: 1 / 0, lambda samples: os._exit(3)] * 2:
    try:
        list(sf.Feed(recipe, collate=collate, workers=2))
    except sf.StepfeedError:
        print("caught")
    gc.collect()
"""
    assert run(script) == "caught\n" * 4


@pytest.fixture(autouse=True)
def no_collector_callbacks():
    """Python swallows a KeyboardInterrupt that lands in one, and Hypothesis leaves one behind."""
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    yield
    gc.callbacks[:] = callbacks
