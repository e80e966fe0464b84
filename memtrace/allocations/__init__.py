"""`--allocations`: attributes each sampled address to the code that allocated it.

The package has three parts, which `tracker` presents to a capture as one object:

- Placing uprobes. `functions` lists the allocators' entry points, `probe_points` chooses the
  instructions to probe in each, and `patches` checks them against the process's memory.
  `probe_manager` attaches the probes, and `follower` does so again after a fork, exec or dlopen.
- The table of live blocks, which bpf/allocator.c fills and `blocks` reads.
- Naming. `sites` turns a block's call stack into the function that owns the block, by the rules in
  `owners`.
"""
