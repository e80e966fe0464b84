"""The console scripts `memtrace` and `memtop`. They run before any slow import."""

import gc
import signal
import sys


def memtrace() -> None:
    """Run the command line. Until `main.run` takes over, Ctrl-C exits without a traceback."""
    gc.disable()  # `main` enables it again once the command line is parsed.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from memtrace.cli.main import run

    run()


def memtop() -> None:
    """Run `memtrace top`."""
    sys.argv.insert(1, "top")
    memtrace()
