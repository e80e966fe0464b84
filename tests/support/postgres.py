"""A PostgreSQL server of our own under pgbench, on a Unix socket."""

import contextlib
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.harness import running

_AS_NOBODY = {"user": "nobody", "group": "nogroup", "extra_groups": [], "cwd": "/"}


def _tool(name):
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))


@contextlib.contextmanager
def postgres(clients=8, scale=2):
    """Yields the postmaster's pid, once the clients are running selects."""
    with tempfile.TemporaryDirectory(prefix="memtrace-postgres-") as folder:
        shutil.chown(folder, "nobody")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **_AS_NOBODY}
        data, there = ("-D", f"{folder}/data"), ("-h", folder)
        subprocess.run([_tool("initdb"), *data, "--no-sync", "--locale=C"], check=True, **quiet)
        settings = ("-k", folder, "--listen_addresses=", "--fsync=off", "--huge_pages=off")
        with running(_tool("postgres"), *data, *settings, **quiet) as server:
            try:
                while subprocess.run([_tool("pg_isready"), *there], **quiet).returncode:
                    assert server.poll() is None
                    time.sleep(0.1)
                pgbench = (_tool("pgbench"), *there)
                subprocess.run([*pgbench, "-i", "-s", str(scale), "postgres"], check=True, **quiet)
                load = ("-n", "-S", "-M", "prepared", "-c", clients, "-T", 600, "-P", 1, "postgres")
                with running(*pgbench, *load, **quiet | {"stderr": subprocess.PIPE}) as client:
                    assert "progress" in client.stderr.readline()
                    yield server.pid
            finally:
                server.terminate()  # so that it removes its shared memory
                server.wait(60)
