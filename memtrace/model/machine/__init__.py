"""Plain data that describes the machine on which the samples were taken."""
