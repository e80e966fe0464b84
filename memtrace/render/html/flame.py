"""The page's flame graph. This module gives flame.js the boxes, and the script draws them."""

import os
from collections.abc import Iterator

from memtrace.analysis.stacks import CallNode
from memtrace.model.text import printable
from memtrace.render.html.markup import data_attribute, note
from memtrace.render.shorten import shortened

_MAX_LABEL = 60  # A longer name loses its template arguments, except in its tooltip.
_MAX_BOXES = 20_000  # The narrowest are left out.


def _hottest_line(node: CallNode) -> str:
    if not node.lines:
        return ""
    file, line = max(node.lines, key=node.lines.__getitem__)
    return printable(f"{os.path.basename(file)}:{line}")


def section(tree: CallNode, is_waiting: bool) -> Iterator[str]:
    """The graph of a tree whose amounts are waiting time, or else overhead."""
    nodes = sorted(tree.walk(), key=lambda box: (-box[2].amount, box[0]))[:_MAX_BOXES]
    names: dict[str, int] = {}
    boxes = [
        [
            depth,
            start,
            node.amount,
            names.setdefault(printable(node.function) or "all", len(names)),
            int(node.is_app),
            _hottest_line(node),
        ]
        for depth, start, node in sorted(nodes, key=lambda box: box[:2])
    ]
    data = {
        "names": [[name, shortened(name, _MAX_LABEL)] for name in names],
        "boxes": boxes,
        "isWaiting": is_waiting,
    }
    width = "waiting" if is_waiting else "overhead"
    yield note(
        f"A box is as wide as its share of the {width}, and its callees are below it. The "
        "program's own code is orange, and that of libraries is grey. Click a box to zoom."
    )
    yield f'<figure class="flame" {data_attribute("flame", data)}></figure>'
