"""ledger.py ACCOUNTS: books orders on demand, as on_demand.h describes.

It allocates, formats, sorts and looks up, so that it runs much of the interpreter's code.
"""

import json
import random
import sys
import time
from collections import Counter

ROUND = 200


def book(accounts, names):
    orders = [(random.choice(names), f"item{random.randrange(5000)}") for _ in range(ROUND)]
    totals = Counter()
    for name, item in sorted(orders):
        accounts[name] += len(item)
        totals[item] += accounts[name]
    return json.dumps(totals.most_common(10))


def main():
    accounts = {f"account{number}": number for number in range(int(sys.argv[1]))}
    names = list(accounts)
    print("ready", flush=True)
    for line in sys.stdin:
        began, steps = time.thread_time_ns(), 0
        while (spent := time.thread_time_ns() - began) < int(line) * 1_000_000:
            book(accounts, names)
            steps += ROUND
        print(steps, spent, flush=True)


main()
