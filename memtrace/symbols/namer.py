"""Moved."""

from memtrace.symbolize.lookup import Lookup as Lookup  # TEMPORARY
from memtrace.symbolize.symbolizer import Namer as Namer  # TEMPORARY
