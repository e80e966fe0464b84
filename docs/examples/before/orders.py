"""Sums 500,000 orders, many times. The program of docs/tutorial-python.md, before its fix."""

import random


class Order:
    def __init__(self, amount):
        self.amount = amount


def revenue(orders):
    total = 0.0
    for order in orders:
        total += order.amount
    return total


orders = [Order(number / 100) for number in range(500_000)]
random.Random(1).shuffle(orders)
print(sum(revenue(orders) for day in range(30)))
