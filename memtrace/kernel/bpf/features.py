"""Detects the kernel features that memtrace's behaviour depends on.

Distributions backport features, so each one is detected from BTF. The version numbers below only
say when it appeared upstream.
"""

from memtrace.kernel.bpf.btf import kernel_btf


def prepares_samples() -> bool:
    """Whether perf fills in physical addresses and page sizes before it runs the BPF program.

    It does since commit 0eed28220598 (6.3), whose series also added perf_prepare_header().
    """
    return kernel_btf().has_function("perf_prepare_header")


def flags_sample_fields() -> bool:
    """Whether perf_sample_data has `sample_flags`, which says which members are valid (6.1)."""
    return "sample_flags" in kernel_btf().members("perf_sample_data")


def instruction_pointer_offset() -> int:
    """The offset of the instruction pointer in this architecture's struct pt_regs."""
    members = kernel_btf().members("pt_regs")
    return next(members[name] for name in ("ip", "pc", "nip", "epc") if name in members)


def counts_lost_records() -> bool:
    """Whether PERF_FORMAT_LOST can report how many records a ring buffer dropped (6.0)."""
    return "lost_samples" in kernel_btf().members("perf_event")


def checks_long_loops() -> bool:
    """Whether the verifier analyses a loop as a whole, as 7.3 does.

    6.12 simulates every iteration, so a long loop exceeds its complexity limit.
    """
    return kernel_btf().has_function("bpf_compute_loops")


def has_maple_tree() -> bool:
    """Whether the kernel keeps a process's VMAs in a maple tree (6.1)."""
    return "mm_mt" in kernel_btf().members("mm_struct")
