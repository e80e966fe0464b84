"""Damaged copies in the caches, and debuginfod servers that stream, stall or never finish."""

import contextlib
import http.server
import itertools
import json
import subprocess
import threading
import time

import pytest

from memtrace.cli.main import main
from memtrace.elf.file import Elf
from memtrace.files.untrusted import open_regular
from memtrace.model.perf.attr import Attr
from memtrace.model.perf.records import Mmap
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Event, Info
from memtrace.model.text import label
from memtrace.symbolize.binaries.live import LiveBinaries
from memtrace.symbolize.buildid import debuginfod
from memtrace.symbolize.buildid.archiver import BuildIdArchiver
from memtrace.symbolize.buildid.cache import caches
from tests.support.batches import batch_of, write

PATH, BASE, BUILD_ID = "/no/such/folder/library.so", 0x7F00_0000_0000, bytes([0xAB] * 20)
SOURCE = """const char padding[40000] = {1};
static __attribute__((used)) int wanted(void) { return 1; }"""


def zeroed(data, section):
    place = Elf.in_memory(data).named[section]
    return data[: place.offset] + bytes(place.size) + data[place.offset + place.size :]


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "last byte missing": lambda data: data[:-1],
    "only the ELF header": lambda data: data[:64],
    "zeroed tail": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "zeroed symbols": lambda data: zeroed(data, b".symtab"),
    "zeroed names": lambda data: zeroed(data, b".strtab"),
    "an error page": lambda _: b"<html>Bad gateway</html>",
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """The bytes of a library, of its stripped copy and of its debug file, and a code offset."""
    folder = tmp_path_factory.mktemp("library")
    link = f"-Wl,--build-id=0x{BUILD_ID.hex()},-z,noseparate-code"
    command = ["gcc", "-g", "-shared", "-nostdlib", link, "-xc", "-", "-o", "whole"]
    subprocess.run(command, input=SOURCE, text=True, check=True, cwd=folder)
    subprocess.run(["strip", "whole", "-o", "stripped"], check=True, cwd=folder)
    subprocess.run(["objcopy", "--only-keep-debug", "whole", "debug"], check=True, cwd=folder)
    listing = subprocess.check_output(["nm", "whole"], text=True, cwd=folder).splitlines()
    (offset,) = (int(line.split()[0], 16) for line in listing if line.endswith(" wanted"))
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {"offset": offset}


@pytest.fixture(autouse=True)
def private_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("PERF_BUILDID_DIR", str(tmp_path / "buildid"))
    monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path / "debuginfod"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    debuginfod._client.cache_clear()
    yield
    debuginfod._client.cache_clear()


@pytest.fixture
def report(build, tmp_path, capsys):
    """Returns the value of a key for the one sample of a recording, and the warnings."""
    info = Info(SOURCES["faults"], [Event("faults", None, Attr(1))], frozenset())
    info.fields = frozenset({"event", "time", "period", "pid", "tid", "ip", "cpumode"})
    columns = {"event": [label("faults")], "pid": [5], "tid": [5], "cpumode": [2]}
    mapping = Mmap(0, 5, 5, BASE, 4096, 0, PATH)
    batch = batch_of([mapping], times=[9], ip=[BASE + build["offset"]], **columns)
    write(tmp_path / "perf.data", info, [batch], {PATH: BUILD_ID})

    def run(key="sym"):
        assert main(["hist", "--by", key, "--json", "-i", str(tmp_path / "perf.data")]) == 0
        output = capsys.readouterr()
        return json.loads(output.out)["rows"][0][key], output.err

    return run


def cache(kind, data):
    (own,) = caches()
    own.add(PATH, BUILD_ID, kind, len(data), lambda: [data])
    return own.find(BUILD_ID, kind).path


@pytest.fixture
def serve(monkeypatch):
    """Starts a server on loopback that sends the chunks from `body(kind)` with no length."""
    with contextlib.ExitStack() as stack:

        def start(body):
            class Handler(http.server.BaseHTTPRequestHandler):
                def do_GET(self):
                    chunks = body(self.path.rpartition("/")[2])
                    self.send_response(404 if chunks is None else 200)
                    self.end_headers()
                    with contextlib.suppress(ConnectionError):
                        for chunk in chunks or ():
                            self.wfile.write(chunk)

                def log_message(self, *_):
                    pass

            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            monkeypatch.setenv("DEBUGINFOD_URLS", f"http://127.0.0.1:{server.server_port}")

        yield start


def assert_blames(warnings, path):
    (warning,) = warnings.splitlines()
    assert f"{path} is damaged" in warning and "stripped" not in warning


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("kind", "original"), [("elf", "whole"), ("debug", "debug")])
def test_a_damaged_copy_in_the_build_id_cache(build, report, serve, kind, original, damage):
    cache("elf", build["stripped"])
    path = cache(kind, DAMAGE[damage](build[original]))
    symbol, warnings = report()
    assert symbol is None
    assert_blames(warnings, path)
    serve(lambda kind: [build["stripped" if kind == "executable" else "debug"]])
    assert report() == ("wanted", "")


def test_a_sound_debug_file_makes_up_for_a_truncated_binary(build, report):
    cache("elf", DAMAGE["truncated"](build["whole"]))
    cache("debug", build["debug"])
    assert report() == ("wanted", "")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("is_served", [True, False])
def test_a_damaged_copy_in_the_debuginfod_cache(build, report, serve, tmp_path, damage, is_served):
    cache("elf", build["stripped"])
    path = tmp_path / "debuginfod" / BUILD_ID.hex() / "debuginfo"
    path.parent.mkdir(parents=True)
    path.write_bytes(DAMAGE[damage](build["debug"]))
    serve(lambda _: [build["debug"]] if is_served else None)
    symbol, warnings = report()
    if is_served:
        assert (symbol, warnings, path.read_bytes()) == ("wanted", "", build["debug"])
    else:
        assert_blames(warnings, path)


def test_a_download_that_breaks_off_is_not_cached(build, report, serve):
    cache("elf", build["stripped"])
    bodies = iter([DAMAGE["truncated"](build["debug"]), build["debug"]])
    serve(lambda _: [next(bodies)])
    assert_blames(report()[1], "the file that debuginfod sent")
    assert report() == ("wanted", "")


def test_recording_replaces_a_damaged_copy_of_the_same_size(build, tmp_path):
    (library := tmp_path / "library.so").write_bytes(build["whole"])
    path = cache("elf", DAMAGE["zeroed tail"](build["whole"]))
    record = Mmap(0, 0, 0, 0, 4096, 0, str(library), inode=library.stat().st_ino)
    archiver = BuildIdArchiver()
    archiver.caches = caches()
    archiver._archive_binary(record, LiveBinaries(True).of(record))
    assert open_regular(path).read(0, 1 << 20) == build["whole"]


@pytest.fixture
def clock(monkeypatch):
    """A clock for the download watchdog that moves only when the test moves it."""

    class FakeTime:
        now = 0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(debuginfod, "time", fake := FakeTime())
    return fake


def paced(chunks, clock, seconds):
    """Move the clock on by `seconds` after each chunk."""
    for chunk in chunks:
        yield chunk
        time.sleep(0.01)
        clock.now += seconds


def test_a_slow_download_without_a_length_completes(build, serve, clock, monkeypatch):
    data, should_abort = build["whole"], debuginfod._DownloadWatchdog.should_abort

    def at_1000_bytes_a_second(watchdog, client, received, total):
        clock.now = received / 1000 if watchdog._has_response() else 0
        return should_abort(watchdog, client, received, total)

    monkeypatch.setattr(debuginfod._DownloadWatchdog, "should_abort", at_1000_bytes_a_second)
    serve(lambda _: paced((data[at : at + 4000] for at in range(0, len(data), 4000)), clock, 0))
    file, problem = debuginfod.fetch("debuginfo", BUILD_ID)
    assert (file.read(0, 1 << 20), problem) == (data, "")
    assert clock.now > 3 * debuginfod.STALL_SECONDS


@pytest.mark.parametrize(
    ("has_header", "chunk", "seconds", "verdict"),
    [
        (False, b"", 1, "stalled"),
        (True, b"", 1, "stalled"),
        (True, b"x", 1, "stalled"),
        (True, bytes(8192), 0, "not an ELF file of the size"),
        (False, bytes(8192), 0, "not an ELF file"),
    ],
    ids=["silent", "stops", "trickles", "overruns", "is not ELF"],
)
def test_a_download_that_never_ends(build, serve, clock, has_header, chunk, seconds, verdict):
    requests, is_over = [], threading.Event()

    def body(kind):
        requests.append(kind)
        rest = itertools.takewhile(lambda _: not is_over.is_set(), itertools.repeat(chunk))
        return paced(itertools.chain([build["debug"][:1000]] * has_header, rest), clock, seconds)

    serve(body)
    try:
        for kind in ("debuginfo", "executable"):
            file, problem = debuginfod.fetch(kind, BUILD_ID)
            assert file is None and verdict in problem
    finally:
        is_over.set()
    assert requests == ["debuginfo"]
    debuginfod._client.cache_clear()  # The next run must not find the failure cached.
    serve(lambda _: [build["debug"]])
    assert debuginfod.fetch("debuginfo", BUILD_ID).file
