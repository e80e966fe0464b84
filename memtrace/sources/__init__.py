"""Sources of samples: which events to open, and which fields each can give."""
