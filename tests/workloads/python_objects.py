"""Python programs whose hot lines and classes are known: python_objects.py JOB SECONDS [CENSUS].

A job builds its data, prints "ready", and works for SECONDS of CPU time. Its hot lines end in a
comment with its name. CENSUS is a file in which to list the address and class of every object.
"""

import ast
import collections
import gc
import os
import random
import signal
import sys
import threading
import time

COUNT = int(os.environ.get("OBJECTS", "400000"))


class Node:
    __slots__ = ("next", "seen", "weight")


class Order:
    def __init__(self, number):
        self.number = number
        self.note = None
        self.total = 1


def shuffled(items):
    items = list(items)
    random.shuffle(items)
    return items


def ring():
    nodes = shuffled(Node() for _ in range(COUNT))
    for at, node in enumerate(nodes):
        node.next, node.seen, node.weight = nodes[at - 1], False, 1
    return nodes


def chase(nodes):
    node = nodes[0]
    for _ in range(len(nodes) // 4):  # slots
        node = node.next.next.next.next.next.next.next.next  # slots


def revenue(orders):
    total = 0
    for order in orders:  # attributes
        total += order.total  # attributes


def tables():
    return dict.fromkeys(range(COUNT)), [None] * (8 * COUNT), shuffled(range(COUNT))


def look_up(data):
    table, items, keys = data
    for key in keys:  # tables
        _ = table[key] is items[8 * key]  # tables


def graph():
    names = [f"user{number}" for number in range(COUNT // 2)]
    return {name: tuple(random.choices(names, k=4)) for name in names}


def bfs(friends):
    seen, queue = set(), collections.deque(["user0"])
    while queue:  # graph
        for friend in friends[queue.popleft()]:  # graph
            if friend not in seen:  # graph
                seen.add(friend)  # graph
                queue.append(friend)  # graph


def syntax_trees():
    with open(ast.__file__) as source:
        text = source.read()
    return shuffled(node for _ in range(COUNT // 20_000) for node in ast.walk(ast.parse(text)))


def count_children(nodes):
    counts = collections.Counter()
    for node in nodes:  # library
        counts[type(node)] += len(list(ast.iter_child_nodes(node)))  # library


def sort_records(records):
    sorted(records)  # sort


def by_callback(nodes):
    """Calls `chase` from C code, so that native frames lie between the Python ones."""
    sorted([nodes], key=chase)


def in_thread(nodes):
    thread = threading.Thread(target=chase, args=(nodes,))
    thread.start()
    thread.join()


JOBS = {
    "slots": (ring, chase),
    "attributes": (lambda: shuffled(map(Order, range(COUNT))), revenue),
    "tables": (tables, look_up),
    "graph": (graph, bfs),
    "library": (syntax_trees, count_children),
    "sort": (lambda: shuffled((random.random(), str(n)) for n in range(COUNT // 2)), sort_records),
    "callback": (ring, by_callback),
    "thread": (ring, in_thread),
    "fork": (ring, chase),
}


def write_census(data, path):
    """List the objects that `data` leads to. They are returned, so that they stay alive."""
    found, pending = {}, [data]
    while pending:
        each = pending.pop()
        if id(each) not in found and not isinstance(each, type):
            found[id(each)] = each
            pending += gc.get_referents(each)
            pending += each if isinstance(each, dict) else ()
    with open(path, "w") as census:
        for address, each in found.items():
            is_flat = isinstance(each, (str, bytes, tuple, int))
            size = each.__sizeof__() if is_flat else type(each).__basicsize__
            print(address, size, type(each).__name__, file=census)
    return found


# With PAUSES set, a timer interrupts the job, spins in code that is not the program's own, prints
# when that was, and stops the process. A debugger then sees the stack that those samples had.
PAUSE = """
def pause(*_):
    began = time.monotonic_ns()
    while time.monotonic_ns() < began + 15_000_000:
        pass
    print(began, began + 15_000_000, flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.005 + random.random() / 100)
"""


def main(job, seconds, census=None):
    prepare, work = JOBS[job]
    data = prepare()
    _alive = census and write_census(data, census)
    print("ready", flush=True)
    if os.environ.get("PAUSES"):
        sys.stdin.readline()
        exec(compile(PAUSE, "<pause>", "exec"), globals())
        signal.signal(signal.SIGVTALRM, globals()["pause"])
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
    if job == "fork" and os.fork():
        os.wait()
        os._exit(0)
    deadline = time.process_time() + float(seconds)
    while time.process_time() < deadline:
        work(data)
    os._exit(0)


main(*sys.argv[1:])
