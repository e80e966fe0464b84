"""What differs between one machine's bcc, libbpf and Python and another's."""

import json
import os
import re
import subprocess
import sys

import pytest

from memtrace.files.untrusted import File
from memtrace.kernel.bpf.bcc import C_FOLDER
from memtrace.kernel.bpf.btf import VMLINUX, Btf, kernel_btf
from memtrace.model.errors import MemtraceError


def python(script, **environment):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("environment", [{}, {"BCC_KERNEL_SOURCE": "/the/callers/own"}])
def test_sampling_leaves_the_environment_that_a_child_gets(environment):
    script = (
        "import memtrace, subprocess\n"
        "before = subprocess.check_output('env').splitlines()\n"
        "memtrace.sample(['true'], 'pid', event='faults')\n"
        "print(set(before) ^ set(subprocess.check_output('env').splitlines()))"
    )
    assert python(script, **environment) == "set()\n"


def test_sampling_faults_needs_neither_pidfd_open_nor_the_x86_decoder():
    """conda's Python lacks the first, and memfd_create too. arm64 lacks the second."""
    script = (
        "import os, sys\n"
        "vars(os).pop('pidfd_open', None)\n"
        "vars(os).pop('memfd_create', None)\n"
        "sys.modules['iced_x86'] = None\n"
        "import memtrace\n"
        "print(len(memtrace.sample(['true'], 'sym,stack', event='faults')['sym']))"
    )
    assert int(python(script, PYTHONWARNINGS="ignore:some functions of")) > 10


def test_a_file_in_memory_needs_no_os_memfd_create(monkeypatch):
    """conda's Python lacks that too."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    file = File.in_memory([b"two ", b"pieces"])
    assert (os.pread(file.fd, 99, 0), os.get_inheritable(file.fd)) == (b"two pieces", False)


def test_a_warning_about_bccs_own_code_is_not_shown(tmp_path):
    (tmp_path / "bcc").mkdir()
    (tmp_path / "bcc/libbcc.py").touch()
    (tmp_path / "bcc/__init__.py").write_text("old = '\\d' is 'd'")
    script = "from memtrace.kernel.bpf.bcc import load_bcc; print(load_bcc().old)"
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    assert python(script, PYTHONPATH=path) == "False\n"


def test_the_offsets_that_the_programs_use_are_bpftools():
    dump = subprocess.check_output(["bpftool", "--json", "btf", "dump", "file", VMLINUX])
    types = {each["id"]: each for each in json.loads(dump)["types"]}

    def offsets(record, base=0):
        while "members" not in record:  # a qualifier, such as const
            record = types[record["type_id"]]
        for member in record["members"]:
            offset = base + member["bits_offset"] // 8
            if member["name"] == "(anon)":
                yield from offsets(types[member["type_id"]], offset)
            else:
                yield member["name"], offset

    structs = {each["name"]: each for each in reversed(types.values()) if each["kind"] == "STRUCT"}
    text = "".join(path.read_text() for path in C_FOLDER.glob("*.c"))
    names = set(re.findall(r"OFFSET\((\w+),", text)) & set(structs)
    assert len(names) > 10
    for name in names:
        assert kernel_btf().members(name) == dict(offsets(structs[name])), name
    functions = [each["name"] for each in types.values() if each["kind"] == "FUNC"]
    assert all(map(kernel_btf().has_function, (functions[0], functions[-1])))
    assert not kernel_btf().has_function("task_struct")
    assert kernel_btf().members("no_such_struct") == {}


def test_btf_with_an_unknown_kind_of_type_is_refused_by_name():
    data = bytearray(VMLINUX.read_bytes())
    first_type = int.from_bytes(data[4:8], "little") + int.from_bytes(data[8:12], "little")
    data[first_type + 7] = 99
    with pytest.raises(MemtraceError, match=r"new kind \(99\)"):
        Btf(bytes(data))
