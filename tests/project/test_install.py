"""The package as users get it: installed outside the checkout, from a wheel or a git URL."""

import os
import re
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def on_two_ranks(*command):
    """Launch as torchrun does, but with a store that listens on loopback alone."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    shared = os.environ | shared | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    with ThreadPoolExecutor() as pool:
        first, _ = pool.map(lambda rank: run(*command, env=shared | {"RANK": rank}), "01")
    return first


def install(folder, what):
    """Install into a new environment, which borrows our dependencies but not our checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        "--no-index",
    ]
    run(folder / "bin/python", "-m", *pip, "--no-compile", what, cwd=folder)
    return packages / "stepfeed"


def files_of(package):
    return {
        path.relative_to(package)
        for path in package.rglob("*.*")
        if path.suffix not in (".pyc", ".nbi", ".nbc")
    }


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_a_git_url_installs_the_whole_package(tmp_path):
    run("git", "init", repository := tmp_path / "repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    git += [f"--git-dir={repository}/.git", f"--work-tree={ROOT}"]
    run(*git, "add", ".", cwd=ROOT)
    run(*git, "commit", "--message", "The working tree", cwd=ROOT)
    package = install(tmp_path / "env", f"git+{repository.as_uri()}")
    assert files_of(package) == files_of(ROOT / "src/stepfeed")
    assert "stepfeed" in run(tmp_path / "env/bin/stepfeed", "--version").stdout


def test_the_demo_trains_from_a_read_only_wheel_and_resumes_on_two_ranks(wheel, tmp_path):
    package = install(tmp_path / "env", wheel)
    assert files_of(package) == files_of(ROOT / "src/stepfeed")
    # Permissions do not stop root, so a file stands wherever a cache folder would be made.
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").touch()
    (tmp_path / "no-home").touch()
    homeless = os.environ | {
        "HOME": str(tmp_path / "no-home"),
        "XDG_CACHE_HOME": str(tmp_path / "no-home"),
    }
    homeless.pop("NUMBA_CACHE_DIR", None)

    demo = run(
        tmp_path / "env/bin/stepfeed", "demo", "mine", "--steps", 20, cwd=tmp_path, env=homeless
    )
    assert "compiling kernels" in demo.stderr
    first, last = map(
        float, re.search(r"loss: (\S+) at the first step, (\S+) after 20", demo.stdout).groups()
    )
    assert last < 0.7 * first
    shares = re.findall(r"(\S+)% of the tokens, for a target of (\S+)%", demo.stdout)
    assert [abs(float(share) - float(target)) < 0.4 for share, target in shares] == [True] * 3
    ours, static = map(float, re.search(r"padding: (\S+)%, .* (\S+)%", demo.stdout).groups())
    assert ours < static
    assert "<svg" in (tmp_path / "mine/forecast.html").read_text()

    recipe = tmp_path / "mine/recipe.yaml"
    recipe.write_text(recipe.read_text().replace("steps: 20", "steps: 24"))
    resumed = on_two_ranks(sys.executable, ROOT / "tests/clean_exit.py", tmp_path / "mine/train.py")
    assert "resuming at step 20" in resumed.stderr
    assert f"loss: {first:.2f} at the first step" in resumed.stdout
    assert "after 24 steps" in resumed.stdout
