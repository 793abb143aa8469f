import os
import pickle
import shutil
from pathlib import Path

import dpdata
import numpy as np
import pytest
import torch

import stepfeed as sf
from stepfeed.errors import DataError, SettingError, StateError, StepfeedError, StoreError
from stepfeed.storage.mapping import mappings_made
from stepfeed.torch import Loss, accumulate, sum_by_sample

THEIR_NAMES = {
    "coord": "coords",
    "box": "cells",
    "energy": "energies",
    "force": "forces",
    "virial": "virials",
}


def write(folder, types=(0, 1, 1), names="O H", frames=4, **changes):
    """Write a system, and return its arrays. A change is a width, an array, or None for none."""
    random = np.random.default_rng([len(types), frames])
    arrays = {"coord": 3 * len(types), "force": 3 * len(types), "box": 9, "energy": 1} | changes
    arrays = {
        name: random.normal(size=(frames, given)) if isinstance(given, int) else np.asarray(given)
        for name, given in arrays.items()
        if given is not None
    }
    (folder / "set.000").mkdir(parents=True)
    (folder / "type.raw").write_text("\n".join(map(str, types)))
    if names:
        (folder / "type_map.raw").write_text(names)
    for name, values in arrays.items():
        np.save(folder / "set.000" / name, values)
    return arrays


def recipe_of(data, keep=None, **settings):
    settings = {"samples_per_step": 10_000, "shuffle": False} | settings
    return sf.Recipe(sources={"atoms": sf.Source(data, keep=keep)}, **settings)


def frames_of(data, **settings):
    [step] = sf.Feed(recipe_of(data, **settings), collate=list, workers=0)
    [batch] = step.batches
    assert batch.samples.sizes.tolist() == [len(frame["atype"]) for frame in batch.data]
    return [batch.data[position] for position in batch.samples.rows.argsort()]


def types_of(data, **settings):
    return [frame["atype"].tolist() for frame in frames_of(data, **settings)]


def plain(frames):
    return [{name: value.tolist() for name, value in frame.items()} for frame in frames]


def their_system(types, frames, nopbc=False):
    random, atoms = np.random.default_rng(len(types)), len(types)
    data = {
        "atom_names": ["O", "H"],
        "atom_numbs": np.bincount(types, minlength=2).tolist(),
        "atom_types": np.array(types),
        "orig": np.zeros(3),
        "coords": random.normal(size=(frames, atoms, 3)),
        "forces": random.normal(size=(frames, atoms, 3)),
        "cells": np.triu(random.uniform(1, 9, size=(frames, 3, 3))).transpose(0, 2, 1),
        "virials": random.normal(size=(frames, 3, 3)),
        "energies": random.normal(size=frames),
        "nopbc": nopbc,
    }
    return dpdata.LabeledSystem(data=data)


def assert_same(frames, systems):
    theirs = [system[row] for system in systems for row in range(len(system))]
    frames = sorted(frames, key=lambda frame: frame["energy"])
    for frame, their in zip(frames, sorted(theirs, key=lambda s: s["energies"][0]), strict=True):
        assert frame["atype"].tolist() == their["atom_types"].tolist()
        assert frame["nopbc"] == their.nopbc
        for name, their_name in THEIR_NAMES.items():
            np.testing.assert_array_equal(frame[name], their[their_name][0], strict=True)


@pytest.mark.parametrize("layout", ["npy", "raw"])
@pytest.mark.parametrize(("types", "frames"), [([1, 0, 1, 1], 7), ([0], 1), ([0, 1, 1], 3)])
@pytest.mark.parametrize("nopbc", [False, True])
def test_frames_equal_dpdatas(tmp_path, layout, types, frames, nopbc):
    their_system(types, frames, nopbc).to(f"deepmd/{layout}", tmp_path, set_size=3)
    theirs, ours = dpdata.LabeledSystem(tmp_path, f"deepmd/{layout}"), frames_of(tmp_path)
    assert [frame["energy"] for frame in ours] == theirs["energies"].tolist()
    if nopbc:  # its zeros are always float64
        theirs.data["cells"] = theirs["cells"].astype(theirs["coords"].dtype)
    assert_same(ours, [theirs])


def test_mixed_systems_equal_dpdatas_and_lose_their_virtual_atoms(tmp_path):
    kinds = [0, 1, 1], [0, 0, 1, 1], [0, 1, 1, 1, 1]
    systems = dpdata.MultiSystems(*(their_system(types, 3) for types in kinds))
    systems.to("deepmd/npy/mixed", tmp_path, atom_numb_pad=4)
    assert np.load(tmp_path / "4/set.000/real_atom_types.npy").min() == -1
    theirs = dpdata.MultiSystems().load_systems_from_file(tmp_path, fmt="deepmd/npy/mixed")
    assert_same(frames_of(tmp_path, type_map=theirs.atom_names), theirs)


def test_a_folder_a_list_a_glob_and_a_range_give_the_same_frames(tmp_path):
    for number in range(3):
        write(tmp_path / f"all/deep/s{number}", frames=number + 1)
    (tmp_path / "all/input.json").write_text("{}")
    (tmp_path / "all/deep/README.md").write_text("# Water")
    (tmp_path / "all/deep/s0/coord.raw").write_text("the sets come first")
    deep, expected = tmp_path / "all/deep", plain(frames_of(tmp_path / "all"))
    assert len(expected) == 6
    for data in deep / "*", deep / "**", deep / "s{0..2}", [f"{deep}/s{n}/" for n in range(3)]:
        assert plain(frames_of(data)) == expected
    with pytest.raises(DataError, match=r"s1/type\.raw twice"):
        frames_of([deep, deep / "s1"])
    with pytest.raises(DataError, match="s7 has none"):
        frames_of([deep / "s1", deep / "s7"])


def test_training_and_validation_folders_are_splits(tmp_path, caplog):
    write(tmp_path / "training_data/a", frames=3)
    write(tmp_path / "validation_data/a", frames=2)
    assert len(frames_of(tmp_path)) == 5
    assert "set `split`" in caplog.text
    source = sf.Source(tmp_path, split="validation")
    [step] = sf.Feed(sf.Recipe(sources={"a": source}, samples_per_step=9))
    assert len(step.samples) == 2


@pytest.mark.parametrize(
    "save",
    [np.asfortranarray, np.ravel, lambda a: a.astype(">f8"), lambda a: a.reshape(4, 3, 3)],
)
def test_an_array_reads_the_same_however_it_was_saved(tmp_path, save):
    arrays = write(tmp_path)
    expected = plain(frames_of(tmp_path))
    for name in "coord", "force", "box":
        np.save(tmp_path / "set.000" / name, save(arrays[name]))
    assert plain(frames_of(tmp_path)) == expected
    assert frames_of(tmp_path)[0]["coord"].dtype.isnative


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\n\n")])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    their_system([0, 1, 1], 2).to("deepmd/raw", tmp_path)
    expected = plain(frames_of(tmp_path, type_map=["H", "O"]))
    for path in tmp_path.iterdir():
        path.write_bytes(f"# a note\n{path.read_text()}".replace("\n", end).encode(encoding))
    assert plain(frames_of(tmp_path, type_map=["H", "O"])) == expected


def test_other_arrays_are_per_atom_or_per_frame(tmp_path, caplog):
    for atoms in 3, 4:
        per_atom = {"aparam": atoms, "atom_ener": atoms, "atom_x": 2 * atoms, "charge": atoms}
        per_frame = {"fparam": 1, "gap": 1, "bands": 12, "virial": 9}
        write(tmp_path / f"{atoms}", [0] * atoms, hessian=9 * atoms**2, **per_atom, **per_frame)
    assert {name: value.shape for name, value in frames_of(tmp_path)[-1].items()} == {
        "coord": (4, 3),
        "force": (4, 3),
        "atype": (4,),
        "aparam": (4, 1),
        "atom_ener": (4,),
        "atom_x": (4, 2),
        "charge": (4,),
        "hessian": (12, 12),
        "energy": (),
        "nopbc": (),
        "box": (3, 3),
        "virial": (3, 3),
        "fparam": (1,),
        "gap": (),
        "bands": (12,),
    }
    assert not caplog.text


def test_a_doubt_about_an_array_is_settled_by_keep(tmp_path, caplog):
    write(tmp_path, velocity=9, virial=9, gap=1)
    assert frames_of(tmp_path)[0]["velocity"].shape == (9,)
    assert "`keep: {velocity: token, gap: sample, virial: sample}`" in caplog.text
    frame = frames_of(tmp_path, keep={"velocity": "token", "gap": "sample"})[0]
    assert frame["velocity"].shape == (3, 3)
    assert frame.keys() == {"coord", "atype", "box", "nopbc", "energy", "force", "velocity", "gap"}
    with pytest.raises(SettingError, match="did you mean 'virial'"):
        frames_of(tmp_path, keep=["virail"])


def test_dipoles_of_some_types_are_spread_over_all_atoms(tmp_path):
    some = write(tmp_path / "a", [1, 0, 1], atomic_dipole=3)["atomic_dipole"]
    write(tmp_path / "b", atom_dipole=9)
    frames = frames_of(tmp_path)
    assert frames[2]["atom_dipole"].tolist() == [[0] * 3, some[2].tolist(), [0] * 3]
    assert frames[-1]["atom_dipole"].all()
    write(tmp_path / "c", [0, 1], atomic_dipole=3)
    with pytest.raises(DataError, match="several choices of types"):
        frames_of(tmp_path)


def test_type_maps_are_brought_to_one(tmp_path, caplog):
    write(tmp_path / "a", [0, 1], "O H", frames=1)
    write(tmp_path / "b", [0, 1], "H C", frames=1)
    write(tmp_path / "c", [0, 0, 0], "C O", frames=1, real_atom_types=[[1, -1, 0]])
    assert types_of(tmp_path) == [[0, 1], [1, 2], [0, 2]]
    assert '`type_map: ["O", "H", "C"]`' in caplog.text
    assert types_of(tmp_path, type_map=["H", "C", "N", "O"]) == [[3, 0], [0, 1], [3, 1]]
    with pytest.raises(DataError, match=r"b has the types \['C'\]"):
        types_of(tmp_path, type_map=["H", "O"])
    write(tmp_path / "d", [2, 0], None, frames=1)
    with pytest.raises(DataError, match=r"d has no type_map\.raw"):
        types_of(tmp_path)
    assert types_of(tmp_path, type_map=["H", "C", "O"])[-1] == [2, 0]


@pytest.mark.parametrize(("names", "agree"), [("H O", False), (None, False), ("O H C", True)])
def test_tasks_may_not_disagree_on_types(tmp_path, names, agree):
    write(tmp_path / "a")
    write(tmp_path / "b", names=names)
    recipe = sf.Recipe(sources={name: tmp_path / name for name in "ab"}, samples_per_step=8)
    if not agree:
        with pytest.raises(SettingError, match=r"type_map: is missing.*'a'.*'b'"):
            sf.Feed(recipe)
        recipe = recipe.replace(type_map=["O", "H"])
    [[batch]] = [step.batches for step in sf.Feed(recipe)]
    of_b = batch.data["atype"][batch.samples.sources == 1]
    assert of_b.tolist() == [[1, 0, 0] if names == "H O" else [0, 1, 1]] * 4


@pytest.mark.parametrize("bad", ["O H", [], ["O", "O"], ["N", False]])
def test_a_type_map_is_a_list_of_distinct_names(bad):
    with pytest.raises(SettingError, match="type_map"):
        recipe_of("anywhere", type_map=bad)


@pytest.fixture
def varied(tmp_path):
    write(tmp_path / "a", frames=5, hessian=81)
    write(tmp_path / "b", [0, 1, 1, 0, 1], frames=3, force=None, box=None)
    (tmp_path / "b/nopbc").touch()
    mixed = [[0, -1, 1, 1], [1, 1, 0, 0], [-1, -1, 1, -1]]
    write(tmp_path / "c", [0] * 4, frames=3, real_atom_types=mixed, energy=None, hessian=144)
    return tmp_path


LAYOUTS = [
    sf.Layout(64),
    sf.Layout(10),
    sf.Layout(24, widths=[4, 8]),
    sf.Layout(12, packed=True),
    sf.Layout(16, packed=True, round_to=4, widths=[16]),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_default_collation_holds_every_frame(varied, layout):
    frames = frames_of(varied)
    [step] = sf.Feed(recipe_of(varied), layout)
    assert len({frozenset(batch.data) for batch in step.batches}) == 1
    for batch in step.batches:
        data = batch.data
        assert data["atype"].size <= layout.max_tokens
        assert data["natoms"].sum() == (data["atype"] >= 0).sum()
        assert not data["coord"][data["atype"] < 0].any()
        for index, row in enumerate(batch.samples.rows):
            frame, own = frames[row], (data["frame"] == index) & (data["atype"] >= 0)
            side = 3 * data["natoms"][index]
            got = {name: data[name][own] for name in ("coord", "atype", "force")}
            got |= {name: data[name][index] for name in ("energy", "box", "nopbc")}
            got["hessian"] = data["hessian"][index, :side, :side]
            for name, value in got.items():
                np.testing.assert_array_equal(value, frame.get(name, 0))
            for name in "energy", "force", "hessian":
                assert data[f"find_{name}"][index] == (name in frame)


def test_virtual_atoms_leave_every_array(varied):
    saved = {name: np.load(varied / f"c/set.000/{name}.npy") for name in ("force", "hessian")}
    frame = frames_of(varied)[-1]
    assert frame["force"].tolist() == [saved["force"][2, 6:9].tolist()]
    assert frame["hessian"].tolist() == saved["hessian"][2].reshape(12, 12)[6:9, 6:9].tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_terms_are_true_means_over_frames_and_atoms(varied, layout):
    torch.manual_seed(0)
    model, frames = torch.nn.Linear(3, 3, dtype=torch.float64), frames_of(varied)
    energy = force = 0
    for frame in frames:
        guess = model(torch.tensor(frame["coord"]))
        if "energy" in frame:
            energy += (guess.sum() - frame["energy"]) ** 2 / len(frames)
        if "force" in frame:
            force += (guess - torch.tensor(frame["force"])).square().sum()
    force /= sum(len(frame["atype"]) for frame in frames)
    [expected] = torch.autograd.grad(energy + force, model.weight)

    def loss_fn(model, data):
        guess = model(data["coord"]) * (data["atype"] >= 0)[..., None]
        energies = (sum_by_sample(guess.sum(-1), data) - data["energy"]) ** 2
        forces = sum_by_sample((guess - data["force"]).square().sum(-1), data)
        terms = {
            "energy": (energies * data["find_energy"], "samples"),
            "force": (forces * data["find_force"], "tokens"),
        }
        return Loss(torch.zeros(()), terms=terms)

    [step] = sf.Feed(recipe_of(varied), layout)
    loss = accumulate(model, step, loss_fn)
    assert loss.metrics == pytest.approx({"energy": energy.item(), "force": force.item()})
    torch.testing.assert_close(model.weight.grad, expected)


def test_workers_and_copies_give_the_same_frames(varied):
    feeds = [sf.Feed(recipe_of(varied, samples_per_step=4), workers=count) for count in (0, 2)]
    alone, helped = (plain(b.data for step in feed for b in step.batches) for feed in feeds)
    assert alone == helped
    frame = frames_of(varied)[0]
    assert pickle.loads(pickle.dumps(frame)).fields == frame.fields


def test_what_cannot_share_a_micro_batch_is_refused(tmp_path):
    write(tmp_path / "a", fparam=1)
    write(tmp_path / "b", fparam=2)
    for other, reason in (tmp_path / "b", "'fparam'"), ([[1, 2]], "is a frame of atoms"):
        recipe = sf.Recipe(sources={"a": tmp_path / "a", "b": other}, samples_per_step=8)
        with pytest.raises(DataError, match=f'{reason}.*per="step"'):
            list(sf.Feed(recipe))
        assert len(list(sf.Feed(recipe.replace(blend=sf.Blend(per="step"))))) == 2
    with pytest.raises(DataError, match=r"b/set\.000/fparam\.npy.*needs 1, to match"):
        frames_of(tmp_path)


@pytest.mark.parametrize("oversize", ["split", "truncate", "concat"])
def test_a_frame_is_never_cut(varied, oversize):
    with pytest.raises(StepfeedError, match=r"(frame of 5 atoms|concat).*skip"):
        sf.Feed(recipe_of(varied, max_length=4, oversize=oversize))
    assert len(frames_of(varied, max_length=4, oversize="skip")) == 8


def test_a_state_survives_a_move_and_knows_every_number(tmp_path):
    arrays = write(tmp_path / "here/a", frames=2000)
    recipe = recipe_of(tmp_path / "here", samples_per_step=3, shuffle=True, steps=2)
    first, second = sf.Feed(recipe)
    moved = shutil.move(tmp_path / "here", tmp_path / "there")

    def resumed(**settings):
        feed = sf.Feed(recipe.replace(sources={"atoms": moved}, **settings))
        feed.load_state_dict(first.state)
        return plain(batch.data for step in feed for batch in step.batches)

    assert resumed() == resumed(type_map=["O", "H", "C"]) == plain([second.batches[0].data])
    with pytest.raises(StateError, match="'atoms'"):
        resumed(type_map=["H", "O"])
    arrays["force"][300, 4] += 1
    np.save(tmp_path / "there/a/set.000/force.npy", arrays["force"])
    with pytest.raises(StateError, match="'atoms'"):
        resumed()


def test_systems_may_be_appended_to_a_run(tmp_path):
    write(tmp_path / "b", frames=6)
    recipe = recipe_of(tmp_path, samples_per_step=2, shuffle=True)
    first = next(iter(sf.Feed(recipe)))
    write(tmp_path / "c", [0, 1], "C O")
    feed = sf.Feed(recipe)
    feed.load_state_dict(first.state)
    rows = [each.row for step in (first, *feed) for each in step.samples]
    assert sorted(rows) == list(range(10))
    write(tmp_path / "a", frames=1)
    with pytest.raises(StateError, match=r"/a/set\.000/coord\.npy"):
        sf.Feed(recipe).load_state_dict(first.state)


def test_frames_may_be_filtered_and_held_out(tmp_path):
    write(tmp_path, frames=40, energy=np.arange(40.0))
    source = sf.Source(tmp_path, where="energy < 30", holdout=0.2)
    recipe = sf.Recipe(sources={"a": source}, samples_per_step=99)
    [[trained], [held]] = ([*sf.Feed(each)] for each in (recipe, recipe.held_out()))
    energies = [e for step in (trained, held) for e in step.batches[0].data["energy"]]
    assert sorted(energies) == list(range(30))


def test_a_file_that_changes_during_a_run_is_an_error(tmp_path):
    arrays = write(tmp_path)
    feed = sf.Feed(recipe_of(tmp_path), workers=0)
    np.save(tmp_path / "set.000/force.npy", arrays["force"][:2])
    with pytest.raises(StoreError, match=r"force\.npy changed"):
        list(feed)


def test_many_systems_hold_no_mapping_and_no_descriptor(tmp_path):
    write(tmp_path / "0", frames=1)
    frames_of(tmp_path)
    for number in range(1, 1000):
        shutil.copytree(tmp_path / "0", tmp_path / str(number), copy_function=os.link)
    feed = sf.Feed(recipe_of(tmp_path), workers=0)
    before = mappings_made(), len(list(Path("/dev/fd").iterdir()))
    assert len(next(iter(feed)).samples) == 1000
    assert mappings_made() == before[0]
    assert len(list(Path("/dev/fd").iterdir())) < before[1] + 10


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("set.000/notes.npy", np.array([Trap()] * 4), "notes.npy holds object.*`keep`"),
        ("set.000/energy.npy", pickle.dumps(Trap()), "energy.npy has a damaged header"),
        ("set.000/energy.npy", np.zeros(3), "energy.npy has 3 numbers.* 4 frames"),
        ("set.000/force.npy", np.zeros((4, 6)), "force.npy has 6 numbers.*needs 9"),
        ("set.000/force.npy", slice(-8), "force.npy.*cut short"),
        ("set.000/coord.npy", np.zeros((4, 8)), "not whole frames of the 3 atoms"),
        ("set.000/coord.npy", np.zeros((0, 9)), "has no frames"),
        ("set.000/natoms.npy", np.zeros(4), "natoms.npy has the name of a field"),
        ("set.000/real_atom_types.npy", np.full((4, 3), 2), "real_atom_types.npy has the type 2"),
        ("set.000/coord.npy", None, "has no coord.npy"),
        ("set.000/box.npy", None, "lacks a box.*nopbc"),
        ("type.raw", None, "has no type.raw"),
        ("type.raw", b"O H H", "names go in type_map.raw"),
        ("type.raw", b"1 2 2", "the type 2, and its type_map.raw has 2 names"),
        ("type.raw", b"0 0.5 nan", "the type 0.5"),
        ("type.raw", b"\n", "type.raw is empty"),
        ("type_map.raw", b"", "type_map.raw is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_system_is_refused_by_name(tmp_path, name, content, message):
    write(tmp_path)
    path = tmp_path / name
    if content is None:
        path.unlink()
    elif isinstance(content, np.ndarray):
        np.save(path, content)
    else:
        path.write_bytes(content if isinstance(content, bytes) else path.read_bytes()[content])
    with pytest.raises(DataError, match=message):
        sf.Feed(recipe_of(tmp_path))


@pytest.mark.parametrize("text", ["1,5\n2,5\n", "1\n2 3\n"])
def test_broken_text_is_refused_by_name(tmp_path, text):
    their_system([0, 1, 1], 2).to("deepmd/raw", tmp_path)
    (tmp_path / "energy.raw").write_text(text)
    with pytest.raises(DataError, match=r"energy\.raw is not a table of numbers.*row"):
        frames_of(tmp_path)
