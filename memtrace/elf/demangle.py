"""Demangles C++ and Rust symbols with c++filt, leaving out the parameters as perf does."""

import re

_MANGLED = re.compile(r"(_[ZR][\w.$]{1,4096})(@.*)?", re.ASCII | re.DOTALL)
_TIMEOUT_SECONDS = 2


def demangle(names: list[str]) -> list[str]:
    """Demangle a batch of names. One that c++filt cannot read is returned unchanged.

    This runs in a separate process, because a crafted name can crash a demangler or make it take
    exponential time.
    """
    matches = [_MANGLED.fullmatch(name) for name in names]
    mangled = [match[1] for match in matches if match]
    if not mangled:
        return names
    import subprocess

    try:
        output = subprocess.run(
            ["c++filt", "--no-params", "--no-verbose"],
            input="\n".join(mangled),
            capture_output=True,
            errors="surrogateescape",
            timeout=_TIMEOUT_SECONDS,
            start_new_session=True,  # Ctrl-C in the terminal must not kill it.
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return names
    readable = dict(zip(mangled, output.split("\n"), strict=False))
    return [
        (readable.get(match[1]) or match[1])[:4096] + (match[2] or "") if match else name
        for name, match in zip(names, matches, strict=True)
    ]
