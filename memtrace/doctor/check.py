"""The result of one of the doctor's checks, which is printed as one line."""

from dataclasses import dataclass
from enum import Enum


class CheckStatus(Enum):
    """The outcome of a check. Its value is the word that starts the line."""

    OK = "ok"
    NOTE = "note"  # It works, with a limitation or a caveat.
    NO = "no"  # It is unavailable here.
    FAILED = "FAILED"  # It appears to work, but gave a wrong answer in the self-test.


@dataclass(frozen=True)
class Check:
    """One result. If something is wrong, `text` gives the cause and the fix."""

    verdict: CheckStatus
    subject: str
    text: str
