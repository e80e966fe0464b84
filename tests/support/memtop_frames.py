"""Reading what memtop prints."""

import re

_TEXTS = ("COMMAND", "MAPPING", "FUNCTION", "OBJECT", "LINE", "MEMBER")


def rows_in(lines):
    """The rows of the first table, by column. Numbers end where their titles end."""
    at = next((n for n, line in enumerate(lines) if re.match(r" +(PID|SHARE)\*? ", line)), None)
    if at is None:
        return []
    titles = list(re.finditer(r"\S+", lines[at]))
    is_text = [t[0].strip("*") in _TEXTS for t in titles]
    rows = []
    for line in lines[at + 1 :]:
        if not re.match(r"[> ] *[0-9]", line):
            break
        row, start = {"chosen": line[0] == ">"}, 1
        for n, title in enumerate(titles):
            end = title.end()
            if is_text[n] and n + 1 == len(titles):
                end = len(line)
            elif is_text[n]:
                after = titles[n + 1]
                end = after.start() if is_text[n + 1] else line.rindex(" ", 0, after.end())
            row[title[0].strip("*")], start = line[start:end].strip(), end
        rows.append(row)
    return rows


def frames_in(text):
    """Each plain frame's lines."""
    return [frame.splitlines() for frame in text.split("\n\n") if frame.startswith("memtop")]
