"""Measure the accuracy of the estimate on some programs, and optionally add them to the corpus."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.waiting import SECONDS, accuracy
from benchmarks.waiting.experiment import FITTED_SETS, HELD_OUT_SETS, KEYS_OF_PROGRAMS

parser = argparse.ArgumentParser(prog="python -m benchmarks.waiting", description=__doc__)
parser.add_argument("names", nargs="+", choices=(*FITTED_SETS, *HELD_OUT_SETS, *KEYS_OF_PROGRAMS))
parser.add_argument("--seconds", type=float, default=SECONDS, help="of sampling, for each case")
parser.add_argument("--keep", type=Path, metavar="FOLDER", help="such as tests/corpus/amd-zen3")
args = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    print(*accuracy(args.names, Path(scratch), args.seconds, args.keep), sep="\n")
