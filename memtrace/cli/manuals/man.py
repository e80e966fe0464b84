"""A man page for memtrace, for memtop and for each subcommand. argparse-manpage formats them."""

import re
from importlib.metadata import version

from argparse_manpage.manpage import Manpage

from memtrace.cli.main import COMMANDS, build_parser
from memtrace.model.fields import FIELDS

_EXIT_STATUS = {
    "0": "Success, even with no samples.",
    "1": "A failure, with one message on standard error.",
    "2": "Wrong usage.",
    "3": "diff --max-increase found a regression.",
    "other": "With -- COMMAND, the status is the command's.",
}


def _roff(text: str) -> str:
    """Escape text, so that options and quotes can be copied from the page."""
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    return re.sub(r"^\.", r"\\&.", text.replace("`", r"\(ga"), flags=re.MULTILINE)


def _definitions(terms: dict[str, str]) -> str:
    return "\n".join(f".TP\n\\fB{_roff(term)}\\fR\n{_roff(text)}" for term, text in terms.items())


def _verbatim(text: str) -> str:
    return f".nf\n{_roff(text)}\n.fi"


def _keys() -> dict[str, str]:
    keys = (entry for entry in FIELDS.values() if entry.title)
    return {", ".join((entry.name, *entry.aliases)): entry.help for entry in keys}


def _page(command: str | None, name: str) -> str:
    parser = build_parser(command)
    parser.prog = "memtop" if name == "memtop" else parser.prog
    usage = re.sub(r"^usage: |^ {7}", "", parser.format_usage().strip(), flags=re.MULTILINE)
    # An epilog has paragraphs of prose, the examples, and for plain memtrace the subcommands.
    paragraphs = re.split(r"\n\s*\n", (parser.epilog or "").strip())
    examples = [each.partition("\n")[2] for each in paragraphs if each.startswith("examples:")]
    prose = [each for each in paragraphs if not each.startswith(("examples:", "subcommands:"))]
    summary = COMMANDS[command] if command else "show which code waits for memory, and why"
    description = "\n.PP\n".join(map(_roff, filter(None, (parser.description, *prose))))
    parser.description = parser.epilog = None
    page = Manpage(parser)
    page.prog, page.description = name, summary
    page.source, page.manual = f"memtrace {version('memtrace')}", "memtrace manual"
    sections = {"synopsis": _verbatim(usage), "description": description}
    if examples:  # They come before the long list of options, as in --help.
        sections["description"] += "\n.SH EXAMPLES\n" + _verbatim("\n".join(examples))
    if command:
        sections["see also"] = ".BR memtrace (1)"
    else:
        pages = {f"memtrace-{each}(1)": text for each, text in COMMANDS.items()}
        sections["subcommands"] = _definitions(pages)
        sections["keys"] = _roff("For --sort, --by and --filter.\n") + _definitions(_keys())
        sections["exit status"] = _definitions(_EXIT_STATUS)
        sections["see also"] = ".BR memtop (1),\n.BR perf\\-mem (1)"
    for heading, content in sections.items():
        page.add_section(heading, "=", content)
    return str(page)


def man_pages() -> dict[str, str]:
    """The text of each page, by its path under a `share` folder."""
    commands = {"memtrace": None, "memtop": "top"} | {f"memtrace-{c}": c for c in COMMANDS}
    return {f"man/man1/{name}.1": _page(command, name) for name, command in commands.items()}
