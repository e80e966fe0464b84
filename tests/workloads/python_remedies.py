"""Times one job on many small objects, before and after each remedy. Prints the seconds as JSON.

The job adds up one field of records that it visits in a random order.
"""

import array
import importlib.util
import json
import random
import time

COUNT = 1_500_000


class Order:
    def __init__(self, number):
        self.number, self.customer, self.total = number, None, number / 2


class SlottedOrder:
    __slots__ = ("customer", "number", "total")
    __init__ = Order.__init__


def best_of(job, *arguments):
    times = []
    for _ in range(3):
        began = time.process_time()
        job(*arguments)
        times.append(time.process_time() - began)
    return min(times)


def over_objects(orders, visits):
    total = 0.0
    for at in visits:
        total += orders[at].total


def over_column(totals, visits):
    total = 0.0
    for at in visits:
        total += totals[at]


visits = array.array("l", random.sample(range(COUNT), COUNT))
totals = array.array("d", (number / 2 for number in range(COUNT)))
seconds = {
    "objects": best_of(over_objects, list(map(Order, range(COUNT))), visits),
    "__slots__": best_of(over_objects, list(map(SlottedOrder, range(COUNT))), visits),
    "array": best_of(over_column, totals, visits),
}
if importlib.util.find_spec("numpy"):
    import numpy as np

    seconds["numpy"] = best_of(lambda: np.asarray(totals)[np.asarray(visits)].sum())
print(json.dumps(seconds))
