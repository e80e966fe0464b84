"""Debian's packages, of any release and architecture, unpacked and never installed."""

import contextlib
import fcntl
import lzma
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MIRROR = "http://deb.debian.org/debian"
SECURITY = "http://deb.debian.org/debian-security"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# The guest's root, its output, a /tmp that it can write to, and a RAM disk to swap to.
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "virtio_console", "overlay", "brd")
# Debian 12's QEMU can go on running code that another CPU has since overwritten. A kernel patches
# itself when perf events come and go, so its guests would oops or lock up on a stale breakpoint.
QEMU_RELEASE = "trixie"


class Archive:
    """apt with lists of its own in `folder`, so that this machine's stay as they are."""

    def __init__(self, folder, release, architecture):
        self._downloads = folder / "archives"
        for needed in (folder / "lists", self._downloads):
            (needed / "partial").mkdir(parents=True)
        sources = [f"{MIRROR} {release}"]
        if release != "sid":
            sources.append(f"{SECURITY} {release}-security")
        lines = (f"deb [signed-by={KEYRING}] {source} main\n" for source in sources)
        (folder / "sources.list").write_text("".join(lines))
        settings = {
            "Dir::Etc::SourceList": folder / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State": folder,
            "Dir::State::status": "/dev/null",
            "Dir::Cache": folder,
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": "root",  # apt's own user cannot write here
            "Debug::NoLocking": "true",
        }
        self._options = [f"-o{name}={value}" for name, value in settings.items()]
        self._get("update", "--error-on=any")

    def _get(self, *arguments):
        command = ["apt-get", "-qq", *self._options, *arguments]
        if subprocess.run(command, cwd=self._downloads).returncode:
            sys.exit(f"apt-get {' '.join(arguments)} failed; see its words above")

    def kernel_packages(self, package):
        """Those that hold the latest build. Newer releases split the image from the modules."""
        command = ["apt-cache", *self._options, "depends", "--important", package]
        said = subprocess.check_output(command, text=True, env={"LC_ALL": "C"})
        parts = re.findall(r"Depends: (linux-(?:image|binary|modules)-\S+)", said)
        return [leaf for part in parts for leaf in self.kernel_packages(part)] or [package]

    def unpack(self, packages, root, dependencies=False):
        if dependencies:
            self._get("install", "--download-only", "--no-install-recommends", *packages)
        else:
            self._get("download", *packages)
        for package in sorted(self._downloads.glob("*.deb")):
            subprocess.run(["dpkg-deb", "-x", package, root], check=True)
            package.unlink()


def cached(folder, fill):
    """`folder`, which fill(new, scratch) makes the first time. It appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                new = Path(scratch, "new")
                new.mkdir()
                fill(new, Path(scratch))
                new.rename(folder)
    return folder


def _add_module(name, root, loaded):
    """Put a module's bytes in `loaded`, after those that it needs. A built-in one has no file."""
    name = name.replace("-", "_")
    file = next(root.rglob(name.replace("_", "[-_]") + ".ko*"), None)
    if not file or name in loaded:
        return
    code = file.read_bytes()
    with contextlib.suppress(lzma.LZMAError):  # only newer kernels compress them
        code = lzma.decompress(code)
    for needed in re.findall(r"[^,]+", re.search(rb"\bdepends=([^\0]*)", code)[1].decode()):
        _add_module(needed, root, loaded)
    loaded[name] = code


def kernel(cache, package, release, architecture):
    """A folder with `vmlinuz`, and `initial`: busybox, and the modules in their order."""

    def fill(new, scratch):
        archive, root = Archive(scratch / "apt", release, architecture), scratch / "root"
        archive.unpack([*archive.kernel_packages(package), "busybox-static"], root)
        next(root.rglob("vmlinuz*")).rename(new / "vmlinuz")
        (new / "initial").mkdir()
        shutil.copy(next(root.rglob("bin/busybox")), new / "initial")
        loaded = {}
        for name in MODULES:
            _add_module(name, root, loaded)
        for place, (name, code) in enumerate(loaded.items()):
            (new / "initial" / f"{place:02}-{name}.ko").write_bytes(code)

    return cached(cache.resolve() / f"{release}-{package}", fill)


def emulator(cache, package, program):
    """The command that runs a QEMU with its own libraries and firmware, on an x86-64 host."""

    def fill(new, scratch):
        Archive(scratch / "apt", QEMU_RELEASE, "amd64").unpack([package], new, dependencies=True)

    usr = cached(cache.resolve() / f"{QEMU_RELEASE}-{package}", fill) / "usr"
    libraries = usr / "lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    return [*loader, usr / "bin" / program, "-L", usr / "share/qemu", "-L", usr / "share/seabios"]
