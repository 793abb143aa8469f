"""A long replay of sizes says so, and a short one is silent."""

import sys

import pytest
from feeds import Sized

import stepfeed as sf
from stepfeed.order import order

RECIPE = sf.Recipe(sources={"s": Sized([3, 1, 4, 2] * 50)}, tokens_per_step=6)
CLOSE_CASE = RECIPE.replace(sources={"s": sf.Source(Sized([4] * 90), epochs=1)}, steps=90)
COSINE = {"type": "cosine", "start_lr": 1.0, "stop_lr": 0.1}
REPLAYS = {
    "seek": lambda: sf.Feed(RECIPE).seek(50),
    "len": lambda: len(sf.Feed(RECIPE)),
    "rate": lambda: next(iter(sf.Feed(RECIPE.replace(lr=COSINE)))),
    "data lasts": lambda: next(iter(sf.Feed(CLOSE_CASE))),
    "forecast": lambda: sf.forecast(RECIPE),
}


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("replay", REPLAYS)
def test_only_a_long_replay_shows_its_progress(replay, terminal, monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    for seconds, is_long in ((1e6, False), (1e-12, True)):
        monkeypatch.setattr(order, "_QUIET_SECONDS", seconds)
        REPLAYS[replay]()
        assert ("replaying sizes" in capsys.readouterr().err) == (is_long and terminal)
        assert caplog.text.count("replaying sizes") == (is_long and not terminal)
