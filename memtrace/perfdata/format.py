"""The constants of the perf.data format, which perf defines on top of the kernel's ABI."""

from enum import IntEnum

from memtrace.model.perf.attr import Sample

MAGIC = 0x32454C4946524550  # "PERFILE2", in the writer's byte order
PIPE_HEADER_SIZE, FILE_HEADER_SIZE = 16, 104
RECORD_HEADER = "IHH"  # type, misc, size
MAX_RECORD_SIZE = 0xFFF8
MISC_BUILD_ID_SIZE = MISC_LOST_TO_FILTER = 1 << 15
CONTEXT_KERNEL, CONTEXT_USER, CONTEXT_LOWEST = ((1 << 64) - n for n in (128, 512, 4095))
CONTEXT_USER_DEFERRED = (1 << 64) - 640  # a cookie follows it, in place of the user frames
CALLCHAIN_DEFERRED = 22  # the kernel's record that has the user frames for a cookie
FLAG_DEFER_CALLCHAIN = 1 << 38  # in the attr of an event whose samples have such cookies
UPDATE_NAME = 2  # the kind of EVENT_UPDATE that names an event


class UserRecordType(IntEnum):
    """The record types that perf itself writes (perf_user_event_type), not the kernel."""

    ATTR = 64
    EVENT_TYPE = 65
    TRACING_DATA = 66
    BUILD_ID = 67
    FINISHED_ROUND = 68
    ID_INDEX = 69
    AUXTRACE_INFO = 70
    AUXTRACE = 71
    EVENT_UPDATE = 78
    FEATURE = 80
    COMPRESSED = 81
    COMPRESSED2 = 83


class Feature(IntEnum):
    """The feature sections (HEADER_*) that describe a recording."""

    BUILD_ID = 2
    HOSTNAME = 3
    OSRELEASE = 4
    ARCH = 6
    NRCPUS = 7
    EVENT_DESC = 12
    NUMA_TOPOLOGY = 14
    CACHE = 20
    MEM_TOPOLOGY = 22
    DIR_FORMAT = 24


# The parts of a sample, in the order in which they are stored.
SAMPLE_ORDER = (
    *(Sample.IDENTIFIER, Sample.IP, Sample.TID, Sample.TIME, Sample.ADDR, Sample.ID),
    *(Sample.STREAM_ID, Sample.CPU, Sample.PERIOD, Sample.READ, Sample.CALLCHAIN, Sample.RAW),
    *(Sample.BRANCH_STACK, Sample.REGS_USER, Sample.STACK_USER, Sample.WEIGHT),
    *(Sample.WEIGHT_STRUCT, Sample.DATA_SRC, Sample.TRANSACTION, Sample.REGS_INTR),
    *(Sample.PHYS_ADDR, Sample.CGROUP, Sample.DATA_PAGE_SIZE, Sample.CODE_PAGE_SIZE, Sample.AUX),
)
# The parts of the sample_id trailer, which ends every other kernel record with sample_id_all.
TRAILER_ORDER = (
    *(Sample.TID, Sample.TIME, Sample.ID, Sample.STREAM_ID, Sample.CPU, Sample.IDENTIFIER),
)


class CorruptRecording(Exception):
    """The file is inconsistent. PerfDataReader adds the file's name and advice to the message."""
