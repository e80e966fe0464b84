"""Ask the released memtrace, and write its names and answers to ../released. See ../README.md.

Unlike the tests, this reads the release's own tables, so that no name can be overlooked. It runs
on that commit only.
"""

import json
import shlex
import warnings

from comparing import documents
from running import HERE, RECORDINGS, SYMFS, counted, output_of, plain, run

import memtrace
from memtrace.api import _FIELDS
from memtrace.cli.main import COMMANDS, _parser
from memtrace.model.fields import FIELDS, KEYS
from memtrace.model.filter import TERMS
from memtrace.render.perf.script import COLUMNS

EXAMPLE_VALUES = {
    **dict.fromkeys(("--pid", "--tid"), "999999999"),
    **dict.fromkeys(("--top", "--frames", "--max-rows"), "1"),
    **dict.fromkeys(("--duration", "--interval", "--delay"), "0.5"),
    **dict.fromkeys(("--ldlat", "--freq", "--map-entries", "--max-series", "--rows"), "97"),
    **dict.fromkeys(("--ring-size", "--bucket"), "2M"),
    **dict.fromkeys(("--by", "--sort", "--fields"), "comm"),
    "--comm": "workload",
    "--cgroup": "/none",
    "--cpu": "0",
    "--input": "@faults",
    "--symfs": "@symfs",
    "--event": "faults",
    "--type": "load,store",
    "--filter": "pid > 0",
    "--output": "out",
    "--html": "page",
    "--field-separator": ";",
    "--view": "sizes",
    "--count": "1000000",
    "--listen": "127.0.0.1:0",
}
SELECTIONS = (
    *("-p 200", "-p 100,200", "--tid 101", "--tid 101,200", "--comm worker,=batch", "-a"),
    *("--cgroup /shop", "-C 1", "-C 0-1,5", "-e mem-stores", "-e hardware", "-e auto", "-t load"),
    *("-t store", "-t load,store", "--all-user", "--all-kernel", "--filter 'node == 1'"),
    "--filter 'node == 1' --filter 'cpu == 1'",
)
FEW = "-i @made-up --symfs @symfs --comm worker,=batch"
FEWER = "-i @made-up --symfs @symfs --filter 'ins_lat == 37'"


def options(command):
    for action in _parser(command or None)._actions:
        if action.option_strings:
            value = [] if action.nargs == 0 else [EXAMPLE_VALUES[action.option_strings[-1]]]
            yield action.option_strings, value


def spellings(line):
    """The line, and the same with each other spelling of each option in it."""
    words = shlex.split(line)
    yield line
    for names, _ in options(words[0] if words[0] in COMMANDS else ""):
        for at, word in enumerate(words):
            if word in names:
                others = (name for name in names if name != word)
                yield from (shlex.join([*words[:at], name, *words[at + 1 :]]) for name in others)


def questions():
    """Each is the form of its answer, and a command line."""
    for name in RECORDINGS:
        file = f"-i @{name} --symfs @symfs"
        yield "json", f"hist --by pid,tid,comm,sym,dso -W {file} --json"
        yield "json", f"advise {file} --json"
        if name != "made-up":
            yield "json", f"report {file} --json"
    for line in (f"report {FEW}", f"{FEW} -t store", "hist --by comm,remote,mem -W " + FEW):
        yield "json", f"{line} --json"
        yield "csv", f"{line} --csv"
    for flag in ("-d", "--no-data", "-W", "--no-weight", "-U", "--phys-data", "--data-page-size"):
        yield "json", f"report {flag} {FEWER} --json"
    yield "json", f"report --code-page-size {FEWER} --json"
    yield "json", f"report -U -s sym {FEW} --json"
    yield "json", f"hist --by comm --by sym {FEW} --json"
    yield "csv", f"report -s comm,sym -x ';' {FEW}"
    both = "@faults @pipe --symfs @symfs"
    for command in ("hist --by", "report --sort", "diff --by"):
        is_diff = command.startswith("diff")
        made_up = FEW.replace("-i", "@made-up") if is_diff else FEW
        timer = "@timer @timer" if is_diff else "-i @timer"
        for key in KEYS:
            file = f"{timer} --symfs @symfs" if key in ("stack", "attribution") else made_up
            yield "json", f"{command} {key} {file} --json"
        yield "json", f"{command} page,phys_page --bucket 1G {made_up} --json"
        yield "json", f"{command} sym --max-rows 2 {made_up} --json"
    for options_ in ("", "--by comm,page_size", "-e faults --comm child", "--filter 'addr & 4096'"):
        yield "json", f"diff {both} {options_} --json"
        yield "csv", f"diff {both} {options_} --csv"
    for form in ("json", "csv"):
        yield form, f"hist --by comm --interval 500ms -i @made-up --{form}"
    stacks = "-i @faults --symfs @symfs"
    for command in ("hist --by comm", "report -s comm"):
        yield "json", f"{command} -g {stacks} --json"
        yield "csv", f"{command} -g {stacks} --csv"
        yield "unordered lines", f"{command} --folded {stacks}"
    yield "json", f"advise -g {stacks} --json"
    yield "lines", f"script -F {','.join(COLUMNS)} {FEWER}"
    for field in COLUMNS:
        needs = {"sym": "ip,", "dso": "ip,", "symoff": "ip,sym,"}.get(field, "")
        yield "lines", f"script -F {needs}{field} {FEWER}"
    yield "lines", f"script {FEWER}"
    yield "lines", f"script -F +pid,-period {FEWER}"
    yield "lines", "script -g -F comm,ip,sym -i @watchpoint --symfs @symfs --comm child"
    yield "lines", f"report -D {FEWER}"
    yield "lines", f"report -D -x, --phys-data --data-page-size {FEWER}"
    yield "lines among others", f"dump {FEWER}"


def answers():
    """Lines that have one answer share an entry."""
    lines_of = {}
    for form, line in questions():
        for spelling in spellings(line) if " --by " not in line or "-W" in line else [line]:
            text = output_of(spelling)
            answer = documents(text) if form == "json" else text.splitlines()
            lines_of.setdefault((form, json.dumps(answer)), []).append(spelling)
    return [
        {"lines": lines, "form": form, "answer": json.loads(answer)}
        for (form, answer), lines in lines_of.items()
    ]


def samples(path):
    fields = []
    for name, field in _FIELDS.items():
        if name == field.name:
            try:
                memtrace.read(path, [name])
                fields.append(name)
            except memtrace.MemtraceError:
                pass
    usual = list(memtrace.read(path))
    return plain(memtrace.read(path, fields, symfs=SYMFS)) | {"usual": usual}


def comparisons():
    """For each term, every word that it takes, or else a value from the recording."""
    columns = memtrace.read(RECORDINGS["made-up"], ["time", "data_src", "period"])
    examples = {name: column[150] for name, column in columns.items()}
    examples |= {"cgroup": "/batch", "ip": "0xffffffff81000000", "pid": 200, "tid": 101}
    examples |= {"addr": "0x40000040", "cacheline": "0x40000040", "page": "1G"}
    examples |= {"phys_addr": "0x40000040", "phys_page": "1G", "local_weight": 700, "ins_lat": 705}
    examples |= {"page_size": "2M", "code_page_size": "4K"}
    for term, name in TERMS.items():
        values = FIELDS[name].values or [examples.get(name, 1)]
        yield from (f"{term} == {value}" for value in values)
        if name != "cgroup":
            yield f"{term} != na"
    yield from (f"weight {sign} 50" for sign in ("!=", "<", "<=", ">", ">=", "&"))
    yield from ("mem_lvl > l2", "mem_op & store", "snoop == na", "page_size>=2m", "WEIGHT == 0x2bc")
    yield from ("cpu == 1, node == 1 || op == store", "cpu == 0 || weight < 40, page_size == 4K")


def filters():
    """The recording and the count for each. The count is None where no recording has the field."""
    for expression in comparisons():
        name = "timer" if expression.startswith("attribution") else "made-up"
        line = f"hist --by event -i @{name} --filter '{expression}'"
        yield [expression, name, None if run(line)[0] == 1 else counted(line)]


def write(name, content):
    """An entry to a line."""
    if isinstance(content, dict):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        text = "{\n" + ",\n".join(lines) + "\n}\n"
    else:
        text = "[\n" + ",\n".join(map(json.dumps, content)) + "\n]\n"
    path = HERE / "released" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


warnings.simplefilter("ignore", RuntimeWarning)
write("options", [[name, *option] for name in ("", *COMMANDS) for option in options(name)])
write("answers", answers())
write("filters", list(filters()))
write("fields", {name: field.name for name, field in _FIELDS.items()})
write(
    "selections",
    {
        spelling.removeprefix("hist "): counted(f"{spelling} --by event -i @made-up")
        for selection in SELECTIONS
        for spelling in spellings(f"hist {selection}")
    },
)
for name, path in RECORDINGS.items():
    write(f"samples/{name}", samples(path))
