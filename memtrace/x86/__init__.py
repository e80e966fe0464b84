"""x86-64 machine code: decoding, registers, instruction effects, control flow and loops.

Three analyses build on this package, each with a value domain of its own. `timer/x86` recovers the
address of a sampled access, `typeinfer` finds the type that an instruction touches, and
`allocations` recognises wrappers of malloc.

Every module except `registers` imports iced-x86, which is slow to import and is not installed on
other architectures. Import them only from code that is itself loaded on demand.
"""
