"""Run the `foveate` command: in this process, in a subprocess, or under torchrun."""

import contextlib
import io
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from foveate.cli import main


def build_cli_command(*arguments):
    return [sys.executable, "-m", "foveate", *map(str, arguments)]


def run_cli_subprocess(*arguments, **options):
    return subprocess.run(build_cli_command(*arguments), capture_output=True, text=True, **options)


def run_cli(*arguments, cwd="."):
    """Run the command in this process, which saves the seconds that importing torch takes."""
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        patch("sys.argv", ["foveate", *map(str, arguments)]),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    if isinstance(code := exit_info.value.code, str):
        code = stderr.write(f"{code}\n") and 1
    texts = (stream.buffer.getvalue().decode() for stream in (stdout, stderr))
    return subprocess.CompletedProcess(arguments, code or 0, *texts)


def run_torchrun(*arguments, nodes=1, program=("-m", "foveate")):
    """Run two processes in total, with one launcher per node, and return their output."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={2 // nodes}"]
    launcher += [f"--nnodes={nodes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}

    def launch_node(node):
        process = subprocess.run(
            [*launcher, f"--node-rank={node}", *program, *map(str, arguments)],
            capture_output=True,
            text=True,
            # On a busy machine, one rank can start long after the other.
            env=os.environ | loopback | {"OMP_NUM_THREADS": "1", "FOVEATE_JOIN_TIMEOUT": "300"},
            timeout=600,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    with ThreadPoolExecutor() as pool:
        return "".join(pool.map(launch_node, range(nodes)))
