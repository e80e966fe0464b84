"""Decoding x86-64 machine code into the `Instruction` objects of iced-x86.

There are three strategies, for three kinds of input:

- `decode_all` is a linear sweep, for a range that is known to hold only code.
- `decode_reachable` is a recursive descent, for a function that may have data in it or after it.
- `decode_window` is for bytes that were cut out of a program at an arbitrary place.
"""

from collections.abc import Callable, Iterable, Iterator

from iced_x86 import Code, Decoder, Instruction, Mnemonic

from memtrace.x86.branches import successors

MAX_INSTRUCTION_BYTES = 15

# Takes an address and a size, and returns up to that many bytes of a program.
ReadCode = Callable[[int, int], bytes]


def mnemonics(names: str) -> frozenset[int]:
    """The decoder's numbers for some mnemonics, which are separated by spaces."""
    return frozenset(getattr(Mnemonic, name) for name in names.upper().split())


def signed(number: int) -> int:
    """The low 64 bits of a number as a signed integer. The decoder's operands are unsigned."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def decode_one(read: ReadCode, address: int) -> Instruction:
    """The instruction at an address. If there is none, the result is invalid and tests false."""
    return Decoder(64, read(address, MAX_INSTRUCTION_BYTES), ip=address).decode()


def decode_all(read: ReadCode, start: int, size: int) -> Iterable[Instruction]:
    """Every instruction in a range of addresses, in order."""
    return Decoder(64, read(start, size), ip=start)


def decode_reachable(read: ReadCode, entry: int, extent: range, limit: int) -> list[Instruction]:
    """Up to `limit` instructions that control can reach from `entry` without leaving `extent`.

    They are in order of address. Calls are stepped over, and indirect jumps are not followed.
    """
    found: dict[int, Instruction] = {}
    pending = [entry]
    while pending and len(found) < limit:
        address = pending.pop()
        if address in extent and address not in found:
            found[address] = decode_one(read, address)
            pending += successors(found[address])
    return [found[address] for address in sorted(found)]


def decode_window(window: bytes, anchor: int) -> list[Instruction]:
    """The instructions in `window`, given that one of them starts at the offset `anchor`.

    Their addresses are offsets in the window. x86 code cannot be decoded backwards, but a decoder
    that starts in the middle of an instruction resynchronises within a few instructions. So this
    tries each start in turn, and takes the earliest from which decoding lands exactly on `anchor`.
    """
    decoder = Decoder(64, window)

    def run_from(offset: int) -> Iterator[Instruction]:
        decoder.position = decoder.ip = offset
        for instruction in decoder:
            # Two zero bytes are padding, or memory that could not be read.
            if (code := instruction.code) == Code.INVALID or (
                code == Code.ADD_RM8_R8 and window.startswith(b"\0\0", instruction.ip)
            ):
                return
            yield instruction

    found: list[Instruction] = []
    tried: set[int] = set()  # An attempt that joins an earlier one would miss the anchor too.
    for start in range(anchor + 1):
        offset, found = start, []
        for instruction in run_from(start) if start not in tried else ():
            if offset >= anchor or offset in tried:
                break
            tried.add(offset)
            found.append(instruction)
            offset = instruction.next_ip
        if offset == anchor:
            break
    return [*found, *run_from(anchor)] if anchor < len(window) else found
