"""perf as an oracle, in a way that holds for its versions 6.1 to 7.2."""

import re
import subprocess


def perf(*args, may_warn=False, stdin=subprocess.DEVNULL):
    """What perf prints. Unless `may_warn`, it must print nothing on stderr."""
    done = subprocess.run(["perf", *map(str, args)], capture_output=True, text=True, stdin=stdin)
    assert done.returncode == 0, done.stderr
    assert may_warn or done.stderr == "", done.stderr
    return done.stdout


def with_plain_names(text):
    """Some builds of perf put a C++ function's parameters, or a Rust one's hash, after it."""
    return re.sub(r"(?<=[\w>])\([^()]*\)( const)?|::h[0-9a-f]{16}\b", "", text)


def script_lines(text):
    """The lines of `script`, less the padding of pid/tid: 5 digits in perf 6.1, and 7 in 6.12."""
    return [re.sub(r" *(\d+/\d+) +", r" \1 ", line, count=1) for line in text.splitlines()]
