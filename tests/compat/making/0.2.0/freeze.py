"""Write what release 0.2.0 added, and what it printed, to released/0.2.0. See ../../README.md.

It reads that release's own tables, so that no name can be overlooked, and runs on that commit only.
"""

import json

from running import HERE, RECORDINGS_0_2, SYMFS, frozen, output_of, plain, run

import memtrace
from memtrace.api import _FIELDS
from memtrace.cli.main import COMMANDS, _parser
from memtrace.model.fields import KEYS

NEW_KEYS = [key for key in KEYS if key not in frozen("fields")]
EXAMPLE_VALUES = {name: value for _, names, value in frozen("options") for name in names}
EXAMPLE_VALUES |= {"--max-blocks": ["4096"], "--order": ["overhead"]}
# These come from the estimate of waiting, which a later release may improve.
ESTIMATED_FIELDS = ("data_src", "mem", "tlb", "snoop")


def new_options():
    old = {(command, name) for command, names, _ in frozen("options") for name in names}
    for command in ("", *COMMANDS):
        for action in _parser(command or None)._actions:
            names = action.option_strings
            if not names or (command, names[-1]) in old or "[" in names[0]:
                continue
            if names == ["--allocations"]:
                yield command, ["--allocations", "--allocations=4K"], []
            else:
                yield command, names, [] if action.nargs == 0 else EXAMPLE_VALUES[names[-1]]


def questions():
    for name in RECORDINGS_0_2:
        file = f"-i @{name} --symfs @symfs"
        for key in ("sym", "stack", *NEW_KEYS):
            bucket = "--bucket 16M" if key == "object_offset" else ""
            yield f"hist --by {key} {bucket} -W {file} --json"
        yield f"report --sort sym,srcline,member {file} --json"
        yield f"diff @{name} @{name} --symfs @symfs --by member --json"
        yield f"types {file} --json"
        yield f"wss {file} --json"
        yield f"advise {file} --json"


def samples(path):
    fields = []
    for name, field in _FIELDS.items():
        if name == field.name and name not in ESTIMATED_FIELDS:
            try:
                memtrace.read(path, [name], symfs=SYMFS)
                fields.append(name)
            except memtrace.MemtraceError:
                pass
    return plain(memtrace.read(path, fields, symfs=SYMFS))


def write(name, entries):
    """Write a JSON object with one member on each line."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path = HERE / "released" / "0.2.0" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


options = {}
for command, *option in new_options():
    options.setdefault(command, []).append(option)
write("options", options)
answered = [line for line in questions() if run(line)[0] == 0]
write("answers", {line: json.loads(output_of(line)) for line in answered})
write("samples", {name: samples(path) for name, path in RECORDINGS_0_2.items()})
