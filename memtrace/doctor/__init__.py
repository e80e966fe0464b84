"""What works on this machine, why the rest does not, and a test of each source."""
