"""Reading DWARF debug information with libdw, in an unprivileged worker process."""
