"""python -m memtrace."""

from memtrace.cli.main import run

run()
