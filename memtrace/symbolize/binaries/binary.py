from memtrace.process.binary import Binary as Binary  # OBSOLETE
