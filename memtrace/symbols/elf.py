"""Moved to memtrace.elf."""

from memtrace.elf.file import Elf as Elf  # TEMPORARY
from memtrace.elf.headers import DYNSYM as DYNSYM  # TEMPORARY
from memtrace.elf.headers import MAX_SECTION as MAX_SECTION  # TEMPORARY
from memtrace.elf.headers import SYMTAB as SYMTAB  # TEMPORARY
from memtrace.elf.headers import X86_64 as X86_64  # TEMPORARY
from memtrace.elf.headers import Corrupt as Corrupt  # TEMPORARY
from memtrace.elf.headers import Section as Section  # TEMPORARY
from memtrace.elf.headers import Segment as Segment  # TEMPORARY
from memtrace.elf.headers import build_id_in as build_id_in  # TEMPORARY
from memtrace.elf.headers import same_build as same_build  # TEMPORARY
from memtrace.elf.headers import string_at as string_at  # TEMPORARY
