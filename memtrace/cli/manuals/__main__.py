"""Writes the man pages and the completion scripts. tools/setup runs it."""

import argparse
from pathlib import Path

from memtrace.cli.manuals.completion import completion_scripts
from memtrace.cli.manuals.man import man_pages


def main() -> None:
    """Write every file under the folder that the command line names."""
    parser = argparse.ArgumentParser("python -m memtrace.cli.manuals", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="such as /usr/local/share")
    folder = parser.parse_args().folder
    try:
        for name, contents in (man_pages() | completion_scripts()).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(contents, "utf-8")
    except OSError as error:
        parser.exit(1, f"memtrace: error: {error.filename}: {error.strerror}\n")


if __name__ == "__main__":
    main()
