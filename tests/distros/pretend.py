"""memtrace's command line, with a log of the BPF code that it loads, perhaps as on another machine.

usage: python -m tests.distros.pretend LOG-FILE [old-kernel] MEMTRACE-ARGUMENTS

This is all that the distribution tests know of memtrace's insides.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from memtrace.capture import planning
from memtrace.cli.main import main
from memtrace.kernel.bpf import features
from memtrace.kernel.bpf.bcc import Module


def run(log_file, *arguments):
    os.environ["MEMTRACE_CACHE"] = ""  # so that every run compiles
    compile_text, load = Module.__init__, Module.load
    log = {"texts": [], "functions": []}

    def compile_and_log(self, text, *args, **options):
        log["texts"].append(text)
        compile_text(self, text, *args, **options)

    def load_and_log(self, function, *args, **options):
        program = load(self, function, *args, **options)
        log["functions"].append(function)
        return program

    Module.__init__, Module.load = compile_and_log, load_and_log
    if arguments[0] == "old-kernel":
        # Before 6.3, samples come without pages. Before 6.2, IBS cannot follow a thread. Before
        # 6.1, nothing says which of a sample's fields are valid, and the mappings are in no tree
        # that the unwinder knows.
        features.prepares_samples = features.flags_sample_fields = lambda: False
        features.has_maple_tree = lambda: False
        make_plan = planning.make_plan
        planning.make_plan = lambda *args: replace(make_plan(*args), per_cpu=True)
        arguments = arguments[1:]
    status = main(list(arguments))
    Path(log_file).write_text(json.dumps(log))
    return status


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
