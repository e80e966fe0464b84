"""Type inference: which member of which type a sampled instruction accesses."""
