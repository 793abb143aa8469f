"""Learn noughts and crosses by self-play: actors append games, a learner trains on a window.

    python examples/self_play.py                      # episode logs in a temporary folder
    python examples/self_play.py --store emulator     # Bigtable, on an emulator that it starts
    python examples/self_play.py --store bigtable://project/instance/table

As in Minigo there are two stores, mixed 9 to 1: ordinary games, and a few of another kind.
Here those are games with many random moves, which keep rare positions in view.
"""

import argparse
import multiprocessing
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import stepfeed as sf
from stepfeed.stores.bigtable import Emulator

LINES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]
# For each store: its share of the moves in a step, and how often its games move at random.
KINDS = {"games": (9, 0.15), "wild": (1, 0.6)}


def choose(weights, board, randomness, dice):
    """Return the board after a move. Row 0 has the mover's marks, and row 1 the other's."""
    free = np.flatnonzero(~board.any(axis=0))
    options = np.repeat(board[None], len(free), axis=0)
    options[np.arange(len(free)), 0, free] = 1
    if dice.random() < randomness:
        return options[dice.integers(len(free))]
    hidden_weight, hidden_bias, value_weight, _ = weights
    hidden = np.maximum(options.reshape(-1, 18) @ hidden_weight.T + hidden_bias, 0)
    return options[(hidden @ value_weight.T).argmax()]


def play(weights, randomness, dice):
    """Return one game: the board after each move, and the outcome for the one who made it."""
    board, boards, won = np.zeros((2, 9), np.uint8), [], False
    while len(boards) < 9 and not won:
        board = choose(weights, board, randomness[len(boards) % 2], dice)
        boards.append(board)
        won = board[0, LINES].all(axis=1).any()
        board = board[::-1]
    outcome = won * (-1.0) ** np.arange(len(boards))[::-1]
    return {"x": np.stack(boards), "outcome": outcome.astype(np.float32)}


def win_rate(weights, games=400):
    """Play a random player, who starts every other game."""
    dice, wins = np.random.default_rng(0), 0
    for number in range(games):
        side = number % 2
        wins += play(weights, (side, 1 - side), dice)["outcome"][side] > 0
    return wins / games


def act(stores, weights_file, stop, seed):
    dice = np.random.default_rng(seed)
    while not stop.is_set() and multiprocessing.parent_process().is_alive():
        with np.load(weights_file) as saved:
            weights = list(saved.values())
        for name, (share, randomness) in KINDS.items():
            stores[name].extend(play(weights, [randomness] * 2, dice) for _ in range(5 * share))


def publish(model, weights_file):
    weights = [parameter.detach().numpy() for parameter in model.parameters()]
    draft = weights_file.with_name("draft.npz")
    np.savez(draft, *weights)
    draft.replace(weights_file)  # so that no actor reads half a file
    return weights


@contextmanager
def actors(act, place, weights_file, count):
    """Run some processes of `act` until the block ends."""
    processes = multiprocessing.get_context("spawn")
    stop = processes.Event()
    started = [
        processes.Process(target=act, args=(place, weights_file, stop, seed))
        for seed in range(count)
    ]
    for actor in started:
        actor.start()
    try:
        yield
    finally:
        stop.set()
        for actor in started:
            actor.join()


def learn(stores, folder, steps, actor_count):
    import torch  # here, so that the actors start without it

    from stepfeed.torch import accumulate

    def source(name, share):
        # 4,000 games in all. After 2,560 moves of them, move on to the newest: 100 or more new.
        window = sf.Window(
            episodes=400 * share,
            min_episodes=20 * share,
            stride=10 * share,
            samples=256 * share,
            latest=True,
            journal=folder / "journal",
            timeout=120,
        )
        return sf.Source(stores[name], weight=share, window=window)

    def squared_error(model, data):
        return (model(data["x"].flatten(1).float())[:, 0] - data["outcome"]).square().sum()

    sources = {name: source(name, share) for name, (share, _) in KINDS.items()}
    recipe = sf.Recipe(sources=sources, steps=steps, samples_per_step=128, lr=0.01)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(18, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
    optimizer = torch.optim.Adam(model.parameters())
    weights_file = folder / "weights.npz"
    before = win_rate(publish(model, weights_file))

    with actors(act, stores, weights_file, actor_count):
        for step in sf.Feed(recipe, workers=1):
            accumulate(model, step, squared_error, optimizer)
            optimizer.step()
            optimizer.zero_grad()
            if step.index % 20 == 0:
                weights = publish(model, weights_file)
            if step.index % 200 == 0:
                window, wild = step.windows["games"], step.metrics["share/wild"]
                print(
                    f"step {step.index:4}: games {window.start} to {window.stop}, "
                    f"{wild:.0%} wild moves, wins {win_rate(weights):.0%}"
                )
    after = win_rate(publish(model, weights_file))
    print(f"wins against a random player: {before:.0%} before, {after:.0%} after")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", help="a folder, a bigtable:// URL, or 'emulator'")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--actors", type=int, default=2)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        place = options.store or str(folder)
        if place == "emulator":
            stack.enter_context(Emulator())
            place = "bigtable://demo/local/noughts"
        if place.startswith("bigtable://"):
            stores = {name: sf.open_bigtable(f"{place}-{name}", create=True) for name in KINDS}
        else:
            stores = {name: sf.EpisodeLog(Path(place, name)) for name in KINDS}
        learn(stores, folder, options.steps, options.actors)


if __name__ == "__main__":
    main()
