"""The exceptions that the command line reports as a single message, without a traceback."""

from collections.abc import Iterable


class MemtraceError(Exception):
    """An expected failure. Its message gives the cause and, where possible, the remedy."""


class UsageError(MemtraceError):
    """Invalid options or arguments. The command exits with status 2."""


class NotPrivileged(MemtraceError):
    """The kernel refused to sample because we lack the privileges."""

    def __init__(self, message: str = "sampling needs root, or CAP_BPF and CAP_PERFMON") -> None:
        super().__init__(message)


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """An error message for an unknown `what`, with the closest known name or else all of them."""
    import difflib

    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(choices)}"
    return f"unknown {what} {name!r}; {hint}"
