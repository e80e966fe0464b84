"""The speed, memory and accuracy targets, each measured against a peer in the same run."""
