"""No held-out row of a followed folder is ever trained on."""

import pytest
from self_play.game_files import content, moves_of, save, take, whole

import stepfeed as sf

NAMES = "9F", "03", "C1", "5C", "E7", "2A"


def recipe_of(folder, names=("games",), **settings):
    for game, name in enumerate(NAMES):
        save(folder / "games" / f"{name}.npz", content(game, 20, ".npz"), age=60 - game)
    window = sf.Window(episodes=3, count=2, timeout=0, journal=folder / "journal")
    source = sf.Source(folder / "games", episode="file", window=window, **settings)
    sources = dict.fromkeys(names, source)
    return sf.Recipe(sources=sources, samples_per_step=7, holdout=0.3, cache=folder / "cache")


def moves(recipe):
    return take(sf.Feed(recipe, collate=moves_of), None)


@pytest.mark.parametrize("deleted", [(), (0, 1, 2), (0, 3, 5)])
@pytest.mark.parametrize(("name", "settings"), [("games", {}), ("group", {"transform": dict})])
def test_they_are_the_untrained_rows_of_the_files_that_remain(tmp_path, deleted, name, settings):
    recipe = recipe_of(tmp_path, **settings)
    if name == "group":
        recipe = recipe.replace(sources={name: sf.Group(sources=recipe.sources)})
    trained = moves(recipe)
    for game in deleted:
        (tmp_path / "games" / f"{NAMES[game]}.npz").unlink()
    save(tmp_path / "games" / "00.npz", content(9, 20, ".npz"), age=99)
    remaining = whole(*set(range(6)) - set(deleted), moves=20)
    expected = [move for move in remaining if move not in trained]
    assert len(expected) > 9
    assert moves(recipe.held_out()) == expected


def test_a_journal_without_games_is_refused(tmp_path):
    with pytest.raises(sf.StepfeedError, match=r"has no games.*once the run has taken some"):
        recipe_of(tmp_path).held_out()


def test_two_sources_on_the_same_files_are_refused(tmp_path):
    with pytest.raises(sf.StepfeedError, match=r"'all' out of source 'new'.*folder of their own"):
        recipe_of(tmp_path, ["all", "new"]).held_out()
