"""Compiling a guest's BPF programs on the host, which takes a second and not half a minute.

Both have the same bcc. The guest leaves a program's text in a shared folder, and finds its code.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from memtrace.kernel.bpf import bcc
from memtrace.kernel.bpf.compiled import CompiledObject

_TAG = "programs"
_IN_GUEST = Path("/run", _TAG)


def _publish(file, text):
    draft = file.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    draft.rename(file)


def _serve(folder, done):
    while not done.wait(0.2):
        for source in folder.glob("*.c"):
            if not (answer := source.with_suffix(".json")).exists():
                _publish(answer, json.dumps(bcc.compiled(source.read_text()).as_json()))


@contextlib.contextmanager
def for_guests():
    """On the host. Yields QEMU's options."""
    done = threading.Event()
    with tempfile.TemporaryDirectory(prefix="memtrace-programs-") as folder:
        server = threading.Thread(target=_serve, args=(Path(folder), done))
        server.start()
        try:
            yield ("-virtfs", f"local,path={folder},mount_tag={_TAG},security_model=none")
        finally:
            done.set()
            server.join()


def _ask_host(text):
    source = _IN_GUEST / f"{hashlib.sha256(text.encode()).hexdigest()}.c"
    _publish(source, text)
    while not (answer := source.with_suffix(".json")).exists():
        time.sleep(0.5)
    return CompiledObject.from_json(json.loads(answer.read_text()))


def leave_to_host():
    """In the guest, for this process and its forks."""
    _IN_GUEST.mkdir()
    subprocess.run(["mount", "-t", "9p", "-o", "trans=virtio", _TAG, _IN_GUEST], check=True)
    bcc.compiled = _ask_host
