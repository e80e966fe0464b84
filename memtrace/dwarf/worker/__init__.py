"""The worker process that calls libdw: its client, its request loop and their protocol."""
