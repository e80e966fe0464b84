"""Names the line, class and field of a sample in a language runtime, such as CPython or HotSpot.

Objects move and die, so a BPF program reads the few words that identify the frame and the type at
the moment of the sample. They are resolved to names soon afterwards, from the process's memory.

    table.py       the runtimes, and how to recognize each among a process's mappings
    interface.py   what a runtime's folder implements
    memory.py      reading a process's memory, which is untrusted
    tracker.py     the thread that attaches to processes and reads the BPF programs' messages
    programs.py    a runtime's BPF program, and the table of the processes that it runs for
    results.py     resolving messages, and joining them to their samples
    providers.py   the runtime's names for `app_line`, `type` and the other keys
"""
