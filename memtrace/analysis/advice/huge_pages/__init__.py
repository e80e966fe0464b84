"""The `huge_pages` finding: hot data that is spread over more base pages than the TLB covers.

`finder` locates such data, `causes` and `obstacles` explain why it is not on huge pages, and
`remedies` says what to change. For `advise --try`, `experiment` collapses the pages in the live
process, and `trial` works out the speed-up.
"""
