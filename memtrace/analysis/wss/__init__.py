"""The working-set curve: the fewest bytes that account for a given share of the access time.

`counts` sums the samples by page, `overlay` lets new memory take the place of memory that is gone,
`estimate` infers the pages that got no sample, and `working_set` puts the results together.
docs/working-set.md describes the method.
"""
