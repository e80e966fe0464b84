"""The analysis behind `memtrace advise`: from samples to findings, each with a remedy and a gain.

Each kind of finding is one module with a `find` function. Huge pages are a subpackage, and the
kinds that follow from an instruction's access pattern are together in `patterns`.
`advisor` aggregates the samples and runs those functions, and `collector` feeds it from a run.
The other modules hold what the kinds share. render/advice/ formats the result.
"""
