"""Merges two tables and groups the result: pandas_job.py ROWS ROUNDS. Prints each step's time."""

import sys
import time

import numpy as np
import pandas as pd

rows, rounds = map(int, sys.argv[1:])
random = np.random.default_rng(1)
orders = pd.DataFrame({"customer": random.integers(rows, size=rows) * 7, "total": 1.0})
customers = pd.DataFrame({"customer": random.permutation(rows) * 7})
customers["city"] = random.integers(rows // 2, size=rows) * 11
print("ready", flush=True)
sys.stdin.readline()
merging = grouping = 0.0
for _ in range(rounds):
    began = time.process_time()
    joined = orders.merge(customers, on="customer")  # merge
    merged = time.process_time()
    joined.groupby("city")["total"].sum()  # group
    merging, grouping = merging + merged - began, grouping + time.process_time() - merged
print(merging, grouping)
