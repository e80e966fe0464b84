"""Real runtimes at work on a large heap. Each is started by a line of shell that has COMMAND in it.

Each function is a context manager that takes a folder and that line, and yields a pid. Those at the
end of the file run the same runtimes on work that allocates and frees often.
"""

import contextlib
import functools
import os
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.harness import ROOT, running, workload

WORKLOADS = ROOT / "tests" / "workloads"
QUIET = {"stdout": subprocess.DEVNULL}


def _started(line, *command, **options):
    """Start a command through the shell line `line`, in which COMMAND stands for it."""
    words = line.replace("COMMAND", shlex.join(map(str, command)))
    return running("sh", "-c", f"exec env {words}", **options)


@contextlib.contextmanager
def _at_work(line, *command, copies=1):
    """Start a workload, wait until it is ready, and yield its pid."""
    with _started(line, *command) as process:
        for _ in range(copies):
            assert process.stdout.readline() == "ready\n"
        print(200_000, file=process.stdin, flush=True)  # the run time in ms, for those that ask
        yield process.pid


def c_program(kind, *flags):
    """heap.c, linked with an allocator or not."""
    copies = 4 if kind == "forks" else 1
    return lambda _, line: _at_work(line, workload("heap", *flags), kind, copies=copies)


def cpython(_folder, line):
    return _at_work(line, sys.executable, WORKLOADS / "dictionary.py", 700_000)


def jvm(folder, line, *options):
    if not (folder / "LookUps.class").exists():
        subprocess.run(["javac", "-d", folder, WORKLOADS / "LookUps.java"], check=True)
    return _at_work(line, "java", "-Xmx1g", *options, "-cp", folder, "LookUps", 1_000_000)


def zgc(folder, line):
    return jvm(folder, line, "-XX:+UseZGC")


def node(kind):
    return lambda _, line: _at_work(line, "node", WORKLOADS / "chain.js", kind)


def _go_program(folder, name):
    if not (folder / name).exists():
        build = ["go", "build", "-ldflags=-s", "-o", folder / name, WORKLOADS / f"{name}.go"]
        subprocess.run(build, check=True, env=os.environ | {"GOCACHE": str(folder / "cache")})
    return folder / name


def go(folder, line):
    return _at_work(line, _go_program(folder, "chain"))


def _await(server, *ping):
    while subprocess.run([*map(str, ping)], capture_output=True).returncode:
        assert server.poll() is None
        time.sleep(0.05)


@contextlib.contextmanager
def redis(folder, line, server="redis-server", keys=1_000_000):
    socket = folder / "redis.sock"
    settings = ("--port", 0, "--unixsocket", socket, "--save", "", "--enable-debug-command", "yes")
    with _started(line, server, *settings, cwd=folder, **QUIET) as process:
        _await(process, "redis-cli", "-s", socket, "ping")
        fill = ["redis-cli", "-s", socket, "debug", "populate", str(keys)]
        subprocess.run(fill, check=True, **QUIET)
        # The server runs the loop itself, so that no client competes with it for the CPU.
        script = f"while true do redis.call('get', 'key:' .. math.random({keys})) end"
        with running("redis-cli", "-s", socket, "eval", script, 0, **QUIET):
            yield process.pid


def _postgres_program(name):
    newest = max(Path("/usr/lib/postgresql").iterdir(), key=lambda each: float(each.name))
    return newest / "bin" / name


@contextlib.contextmanager
def postgres_folder():
    """A database cluster, whose server listens on a socket in the folder alone."""
    with tempfile.TemporaryDirectory(prefix="memtrace-postgres-") as name:
        shutil.chown(name, "postgres")
        create = [_postgres_program("initdb"), "--no-sync", "-A", "trust", f"{name}/data"]
        subprocess.run(create, check=True, user="postgres", cwd=name, **QUIET)
        yield Path(name)


def postgres_environment(folder):
    """For its clients."""
    return os.environ | {"PGHOST": str(folder), "PGUSER": "postgres", "PGPORT": "5432"}


@contextlib.contextmanager
def postgres(folder, line):
    """Under pgbench with 8 clients. `folder` is from postgres_folder."""
    settings = ("listen_addresses=", "shared_buffers=256MB", "fsync=off", "autovacuum=off")
    options = ["-D", folder / "data", "-k", folder, *(f"--{each}" for each in settings)]
    as_owner = {"user": "postgres", "cwd": folder, "stderr": subprocess.DEVNULL}
    environment = postgres_environment(folder)
    pgbench = functools.partial(subprocess.run, check=True, env=environment, capture_output=True)
    with _started(line, _postgres_program("postgres"), *options, **as_owner) as server:
        try:
            _await(server, "pg_isready", "-h", folder, "-p", 5432)
            if not (folder / "filled").exists():
                pgbench(["pgbench", "-i", "-s", "8", "-I", "dtGvp"])
                (folder / "filled").touch()
            pgbench(["pgbench", "-n", "-S", "-M", "prepared", "-t", "20000"])  # fills the buffers
            load = ("pgbench", "-n", "-S", "-M", "prepared", "-c", 8, "-T", 200)
            with running(*load, env=environment, stderr=subprocess.DEVNULL, **QUIET):
                time.sleep(0.5)
                yield server.pid
        finally:
            server.terminate()
            server.wait()


# Programs that allocate and free often. Each takes a folder and a line of shell with COMMAND in it,
# runs to its end, and returns its page faults.


def _faults(line, *command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
    with _started(line, *command, **QUIET) as process:
        assert process.wait() == 0
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt - before


def _faults_in_stat(text):
    return int(text.rpartition(")")[2].split()[7])


def c_churn(*flags, arguments=(1024, 100)):
    return lambda _, line: _faults(line, workload("alloc_free", *flags), *arguments)


def cpython_churn(_folder, line):
    script = (
        "for _ in range(20): objects = [(n,) for n in range(50_000)]; del objects; b'1' * 2**20"
    )
    return _faults(line, sys.executable, "-c", script)


def jvm_churn(folder, line, *options):
    if not (folder / "AllocFree.class").exists():
        subprocess.run(["javac", "-d", folder, WORKLOADS / "AllocFree.java"], check=True)
    return _faults(line, "java", "-Xms8m", "-Xmx256m", *options, "-cp", folder, "AllocFree")


def zgc_churn(folder, line):
    return jvm_churn(folder, line, "-XX:+UseZGC")


def node_churn(_folder, line):
    script = "for (let n = 0; n < 100; n++) Buffer.alloc(1 << 20, 1), new Array(1 << 17).fill(n)"
    return _faults(line, "node", "-e", script)


def go_churn(folder, line):
    return _faults(line, _go_program(folder, "alloc_free"))


def redis_churn(folder, line):
    socket = folder / "churn.sock"
    script = "for n = 1, 100 do redis.call('setrange', 'k', 2^20, n); redis.call('del', 'k') end"
    settings = ("--port", 0, "--unixsocket", socket, "--save", "")
    with _started(line, "redis-server", *settings, cwd=folder, **QUIET) as process:
        _await(process, "redis-cli", "-s", socket, "ping")
        subprocess.run(["redis-cli", "-s", socket, "eval", script, "0"], check=True, **QUIET)
        return _faults_in_stat(Path(f"/proc/{process.pid}/stat").read_text())


def postgres_churn(folder):
    """The faults of one backend of a running server."""
    query = "select sum(length(repeat('x', 1000000 + n))) from generate_series(1, 50) n"
    command = ["psql", "-At", "-c", query, "-c", "select pg_read_file('/proc/self/stat')"]
    return _faults_in_stat(
        subprocess.check_output(command, env=postgres_environment(folder), text=True)
    )
