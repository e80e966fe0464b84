"""The old path of a module, until allocations/ follows its move."""

from memtrace.process.binary import Binary as Binary  # OBSOLETE
