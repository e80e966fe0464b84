"""Starting a worker: a Python process that does one job for memtrace, and talks over a socket."""

import json
import os
import socket
import subprocess
import sys

# The worker runs isolated (-I), and then takes over our sys.path so that it finds the same code.
_BOOTSTRAP = (
    "import importlib, json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "importlib.import_module(sys.argv[2]).serve()"
)


def start(module: str, channel: socket.socket) -> "subprocess.Popen[bytes]":
    """Run the module's `serve()` in a new process, with `channel` as its standard input."""
    return subprocess.Popen(
        [sys.executable, "-I", "-c", _BOOTSTRAP, json.dumps(list(map(str, sys.path))), module],
        stdin=channel.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # so that Ctrl-C in the terminal does not reach it
    )
