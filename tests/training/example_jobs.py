"""Examples run as scripts, in forks of a process that has the frameworks imported."""

import multiprocessing
import os
import runpy
import socket
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
CLEAN_EXIT = Path(__file__).parents[1] / "clean_exit.py"


def run_scripts(folder, *commands):
    """Run (function, arguments) pairs side by side, and return what each printed."""
    fork = multiprocessing.get_context("fork")
    logs = [folder / f"{number}.log" for number in range(len(commands))]
    processes = [
        fork.Process(target=_run, args=(log, *command))
        for log, command in zip(logs, commands, strict=True)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(400)
        process.terminate()
    printed = [log.read_text() for log in logs]
    if any(process.exitcode != 0 for process in processes):
        raise RuntimeError("\n".join(printed))
    return printed


def _run(log, function, *arguments):
    os.environ["STEPFEED_CACHE"] = str(log.parent / "cache")
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.path.insert(0, str(EXAMPLES))
    function(*map(str, arguments))


def script(name, *arguments):
    sys.argv = [name, *arguments]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def launcher(node_rank, port, *arguments):
    """Be `torchrun` on one of two nodes."""
    from torch.distributed import TCPStore, run

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # NCCL refuses two ranks on one GPU
    if node_rank == "0":
        # torchrun would listen on every interface, but it takes up this loopback server instead.
        listener = socket.create_server(("127.0.0.1", int(port))).detach()
        options = {"multi_tenant": True, "master_listen_fd": listener, "wait_for_workers": False}
        _server = TCPStore("127.0.0.1", int(port), is_master=True, **options)
    nodes = ["--nnodes", "2", "--node-rank", node_rank, "--nproc-per-node", "1"]
    address = ["--master-addr", "127.0.0.1", "--master-port", port]
    run.main([*nodes, *address, str(CLEAN_EXIT), str(EXAMPLES / "multi_node.py"), *arguments])


def jax_under_two_layouts():
    import jax_widths

    import stepfeed as sf

    table = jax_widths.train(jax_widths.LAYOUT)
    print("compiled", jax_widths.loss_and_gradient._cache_size())
    other = jax_widths.train(sf.Layout(4096, widths=[256]))
    print("difference", float(abs(table - other).max() / abs(other).max()))
