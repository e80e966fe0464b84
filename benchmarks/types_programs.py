"""Redis, memcached and Lua, built from Debian's sources with -O2 -g, and recorded under load."""

import contextlib
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MEMTRACE
from tests.support.harness import running
from tests.support.known_types import SOURCES

CACHE = Path(sys.prefix) / "cache" / "programs"
SECONDS = 4
# Each source package, the program in it, and how to build that.
_BUILDS = {
    "redis": ("src/redis-server", "make -C src redis-server OPTIMIZATION=-O2 MALLOC=libc"),
    "memcached": ("memcached", "./configure CFLAGS='-O2 -g' --disable-docs && make memcached"),
    "lua5.4": ("lua", "gcc -O2 -g -DLUA_USE_LINUX -o lua $(ls src/*.c | grep -v luac.c) -lm -ldl"),
}
NAMES = tuple(_BUILDS)
_BUILDS["redis-jemalloc"] = ("src/redis-server", "make -C src redis-server MALLOC=jemalloc")
_KEYS = 500_000


def _fetch(package: str) -> None:
    """With package lists of its own, so that the machine's need no deb-src line."""
    lists = CACHE / "apt" / "lists"
    (lists / "partial").mkdir(parents=True, exist_ok=True)
    ask = ["apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)"]
    ask += ["Origin: Debian", "Component: main"]
    places = set(subprocess.check_output(ask, text=True).splitlines())
    (lists.parent / "sources.list").write_text("".join(f"deb-src {each}\n" for each in places))
    settings = {
        "Dir::Etc::SourceList": lists.parent / "sources.list",
        "Dir::Etc::SourceParts": os.devnull,
        "Dir::State::Lists": lists,
        "Dir::Cache": lists.parent,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "source", "--download-only", package], check=True, cwd=CACHE)


def built(package: str) -> Path:
    """The program, which is built the first time."""
    name, command = _BUILDS[package]
    folder = CACHE / package
    if not (folder / name).exists():
        package = package.partition("-")[0]  # without the name of another way to build it
        _fetch(package)
        folder.mkdir(exist_ok=True)
        archive = next(CACHE.glob(f"{package}_*.orig.tar.?z"))
        subprocess.run(["tar", "-C", folder, "--strip-components=1", "-xf", archive], check=True)
        subprocess.run(["nice", "sh", "-c", command], cwd=folder, check=True, capture_output=True)
    return folder / name


def _connect(path: Path) -> socket.socket:
    while not path.exists():
        time.sleep(0.05)
    time.sleep(0.1)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(path))
    return connection


@contextlib.contextmanager
def _redis(folder: Path) -> Iterator[int]:
    """Pipelined GETs of random keys."""
    path = folder / "redis.sock"
    settings = ("--port", 0, "--unixsocket", path, "--save", "")
    with running(built("redis"), *settings, cwd=folder, stdout=subprocess.DEVNULL) as server:
        _connect(path).close()
        client = ("redis-benchmark", "-s", path, "-q", "-P", 64, "-r", _KEYS)
        fill = (*client, "-t", "set", "-n", 2 * _KEYS)
        subprocess.run([*map(str, fill)], check=True, stdout=subprocess.DEVNULL)
        with running(*client, "-t", "get", "-n", 2_000_000_000, stdout=subprocess.DEVNULL):
            yield server.pid


def _ask_until(connection: socket.socket, done: threading.Event) -> None:
    keys = [b"key%d" % key for key in random.Random(1).sample(range(_KEYS), _KEYS)]
    requests = [b"get %s\r\n" % b" ".join(keys[at : at + 500]) for at in range(0, _KEYS, 500)]
    while not done.is_set():
        connection.sendall(random.choice(requests))
        while not connection.recv(1 << 20).endswith(b"END\r\n"):
            pass


@contextlib.contextmanager
def _memcached(folder: Path) -> Iterator[int]:
    """Gets of 500 random keys at a time."""
    path, done = folder / "memcached.sock", threading.Event()
    settings = ("-s", path, "-u", "root", "-t", 1, "-m", 512)
    with running(built("memcached"), *settings) as server, _connect(path) as connection:
        fill = (b"set key%d 0 0 8 noreply\r\n%8d\r\n" % (key, key) for key in range(_KEYS))
        connection.sendall(b"".join(fill))
        client = threading.Thread(target=_ask_until, args=(connection, done))
        client.start()
        try:
            yield server.pid
        finally:
            done.set()
            client.join()


@contextlib.contextmanager
def _lua(_folder: Path) -> Iterator[int]:
    with running(built("lua5.4"), SOURCES / "mixed.lua", 1000) as process:
        yield process.pid


def record(package: str, folder: Path) -> Path:
    """A timer recording of one of NAMES."""
    path = folder / f"{package}.data"
    with {"redis": _redis, "memcached": _memcached, "lua5.4": _lua}[package](folder) as pid:
        options = ("-e", "timer", "-F", 2000, "-N", "-d", "--no-probe", "--duration", SECONDS)
        options += ("-o", path, "-p", pid)
        subprocess.run([*MEMTRACE, "record", *map(str, options)], check=True, capture_output=True)
    return path
