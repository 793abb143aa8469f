"""Learn noughts and crosses from a folder that actors keep writing to, in Minigo's layout.

    python examples/self_play_files.py

Each game is one file, `HOUR/TIME-HOST.tfrecord.zz`. The actors know nothing of stepfeed and take
no care: they write straight to the final name. The learner follows the folder, and deletes the
games that its window has left behind. The game itself is in self_play.py.
"""

import argparse
import multiprocessing
import os
import struct
import tempfile
import time
import zlib
from pathlib import Path

import google_crc32c
import numpy as np
from self_play import actors, play, publish, win_rate

import stepfeed as sf

HISTORY = 8  # `x` has two planes for each of the last positions, and one for the colour to play


def field(number, content):
    """Return a protobuf field that holds bytes, or another message."""
    head, length = [number << 3 | 2], len(content)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + content


def tf_record(x, pi, outcome):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    lists = {b"x": (1, x), b"pi": (1, pi), b"outcome": (2, outcome)}  # 1 is bytes, and 2 floats
    features = (
        field(1, field(1, name) + field(2, field(kind, field(1, value.tobytes()))))
        for name, (kind, value) in lists.items()
    )
    example = field(1, b"".join(features))
    return checked(struct.pack("<Q", len(example))) + checked(example)


def minigo_records(game):
    """Yield for each move the position before it, the move, and the outcome for black."""
    history = np.zeros((HISTORY, 2, 9), np.uint8)  # newest first; the mover's marks first
    for number, after in enumerate(game["x"]):
        colour = np.full((1, 9), number % 2 == 0, np.uint8)
        x = np.concatenate([history.reshape(-1, 9), colour]).T  # points, then planes
        pi = np.append(after[0] - history[0, 0], 0).astype(np.float32)  # the last is a pass
        yield tf_record(x, pi, game["outcome"][0])
        history = np.concatenate([after[None], history[:-1]])[:, ::-1]


def act(games, weights_file, stop, seed):
    dice = np.random.default_rng(seed)
    while not stop.is_set() and multiprocessing.parent_process().is_alive():
        with np.load(weights_file) as saved:
            game = play(list(saved.values()), [0.25, 0.25], dice)
        hour = games / time.strftime("%Y-%m-%d-%H")
        hour.mkdir(exist_ok=True)
        path = hour / f"{time.time_ns()}-{os.getpid()}.tfrecord.zz"
        path.write_bytes(zlib.compress(b"".join(minigo_records(game))))
        time.sleep(0.005)  # leaves a small machine's cores to the learner


def squared_error(model, data):
    """The model values the position after a move, for the player who made it."""
    x = data["x"].reshape(-1, 9, 2 * HISTORY + 1).float()
    after = x[:, :, :2].transpose(1, 2).flatten(1).clone()
    after[:, :9] += data["pi"][:, :9]
    outcome = data["outcome"] * (2 * x[:, 0, -1] - 1)
    return (model(after)[:, 0] - outcome).square().sum()


def learn(folder, steps, actor_count):
    import torch  # here, so that the actors start without it

    from stepfeed.torch import accumulate

    games, weights_file = folder / "selfplay", folder / "weights.npz"
    games.mkdir()
    # After 2,560 moves of the last 500 games, move on to the newest: 50 or more new ones.
    window = sf.Window(
        episodes=500,
        min_episodes=200,
        stride=50,
        samples=2560,
        latest=True,
        journal=folder / "journal",
        timeout=120,
    )
    recipe = sf.Recipe(
        sources={"games": sf.Source(games, episode="file", window=window)},
        steps=steps,
        samples_per_step=128,
        lr=0.01,
        cache=folder / "cache",
    )
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(18, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
    optimizer = torch.optim.Adam(model.parameters())
    before, deleted = win_rate(publish(model, weights_file)), 0

    with actors(act, games, weights_file, actor_count):
        for step in sf.Feed(recipe, workers=1):
            loss = accumulate(model, step, squared_error, optimizer)
            optimizer.step()
            optimizer.zero_grad()
            if not (view := step.windows["games"]).left:
                publish(model, weights_file)
                for path in view.stale_files():  # a run that saves checkpoints saves one first
                    path.unlink()
                    deleted += 1
                print(f"step {step.index:4}: games {view.start} to {view.stop}, loss {loss:.3f}")
    after = win_rate(publish(model, weights_file))
    print(f"{deleted} old games deleted")
    print(f"wins against a random player: {before:.0%} before, {after:.0%} after")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--actors", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        learn(Path(folder), options.steps, options.actors)


if __name__ == "__main__":
    main()
