"""Sums 500,000 orders, many times. The program of docs/tutorial-python.md, after its fix."""

import random
from array import array


def revenue(amounts):
    total = 0.0
    for amount in amounts:
        total += amount
    return total


amounts = array("d", (number / 100 for number in range(500_000)))
random.Random(1).shuffle(amounts)
print(sum(revenue(amounts) for day in range(30)))
