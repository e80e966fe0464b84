"""System calls and kernel files: perf events, rings, BTF, bcc, netlink, topology."""
