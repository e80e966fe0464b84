"""The files that a command writes beside its result: the HTML page and the pprof profile."""
