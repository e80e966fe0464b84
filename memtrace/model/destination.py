"""Moved to memtrace.files.destination."""

from memtrace.files.destination import Destination as Destination  # TEMPORARY
from memtrace.files.destination import Owner as Owner  # TEMPORARY
from memtrace.files.destination import RecordingDestination as RecordingDestination  # TEMPORARY
from memtrace.files.destination import is_among as is_among  # TEMPORARY
