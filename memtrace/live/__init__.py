"""Views that run until stopped: memtop and the metrics endpoint."""
