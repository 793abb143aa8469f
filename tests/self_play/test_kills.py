"""Real actors and learners, killed with SIGKILL at random moments."""

import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack

from self_play.game_files import content, whole

# Writes each game that no other actor has claimed, straight under its name, a few bytes at a time.
ACTOR = """
import os, pathlib, time
for source in sorted(pathlib.Path("planned").iterdir()):
    try:
        os.mkdir(f"claimed/{source.name}")
    except FileExistsError:
        continue
    data = source.read_bytes()
    with open(f"games/{source.name}", "wb", buffering=0) as file:
        for at in range(0, len(data), 64):
            file.write(data[at : at + 64])
            time.sleep(0.005)
"""

# Forks a learner for each line that it is sent, to spare the imports. A learner goes on from its
# rank's last checkpoint, which is one line with the step's moves and the state.
LEARNERS = """
import json, os, pathlib, signal, sys
import stepfeed as sf
import stepfeed.formats.row_files.followed, stepfeed.stores.tf_example
list(sf.Feed(sf.Recipe(sources={"warm-up": range(9)}, tokens_per_step=9), collate=len))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)

def learn(rank):
    window = sf.Window(episodes=1, journal="journal", timeout=60)
    source = sf.Source("games", episode="file", window=window)
    feed = sf.Feed(
        sf.Recipe(sources={"games": source}, tokens_per_step=2, cache="cache"),
        collate=lambda samples: [(int(s["game"]), int(s["move"])) for s in samples],
        dp_rank=rank, dp_size=2, workers=rank,
    )
    saved = pathlib.Path(f"rank{rank}.json")
    state, steps = json.loads(saved.read_text())
    if state:
        feed.load_state_dict(state)
    for step in feed:
        steps.append([move for batch in step.batches if not batch.filler for move in batch.data])
        saved.with_suffix(".tmp").write_text(json.dumps([step.state, steps]))
        saved.with_suffix(".tmp").replace(saved)

learners = {}
try:
    print(flush=True)
    for rank in map(int, sys.stdin):
        if rank in learners:
            os.kill(learners.pop(rank), signal.SIGKILL)
        if not (child := os.fork()):
            try:
                learn(rank)
            except Exception:
                import traceback; traceback.print_exc()
            finally:
                os._exit(1)
        learners[rank] = child
finally:
    for child in learners.values():
        os.kill(child, signal.SIGKILL)
"""


def test_nothing_is_lost_or_repeated(tmp_path):
    for folder in ("planned", "claimed", "games"):
        (tmp_path / folder).mkdir()
    dice, planned = random.Random(0), {}
    for game in range(150):
        suffix = dice.choice([".tfrecord.zz", ".tfrecord.gz", ".npz"])
        planned[game] = tmp_path / "planned" / f"{dice.getrandbits(64):016X}{suffix}"
        planned[game].write_bytes(content(game, 4, suffix))
    checkpoints = [tmp_path / f"rank{rank}.json" for rank in range(2)]
    for checkpoint in checkpoints:
        checkpoint.write_text("[null, []]")

    with ExitStack() as stack:

        def start(*arguments, **options):
            process = subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, **options)
            return stack.enter_context(process)

        learners = start("-c", LEARNERS, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        learners.stdout.readline()
        learners.stdin.write(b"0\n1\n")
        actors = [start("-S", "-c", ACTOR) for _ in range(3)]
        for _ in range(16):
            time.sleep(dice.uniform(0.05, 0.3))
            actors.pop(0).kill()
            actors.append(start("-S", "-c", ACTOR))
            learners.stdin.write(b"%d\n" % dice.randrange(2))
        for actor in actors:
            actor.wait()

        written = {path.name: path.read_bytes() for path in (tmp_path / "games").iterdir()}
        finished = [g for g, path in planned.items() if written.get(path.name) == path.read_bytes()]
        assert 100 < len(finished) < len(written)  # so some were left half-written
        deadline, killed_at = time.monotonic() + 120, 0
        while True:
            steps = [json.loads(checkpoint.read_text())[1] for checkpoint in checkpoints]
            if min(map(len, steps)) >= 2 * len(finished) or time.monotonic() > deadline:
                break
            if (done := min(map(len, steps))) > killed_at + 30:  # on a busy machine, most are left
                killed_at = done
                learners.stdin.write(b"%d\n" % dice.randrange(2))
            time.sleep(0.05)

    together = [[*map(tuple, first + second)] for first, second in zip(*steps, strict=True)]
    assert all(one[0] == other[0] for one, other in together)  # the ranks are in the same game
    assert sorted(move for step in together for move in step) == whole(*finished, moves=4)
