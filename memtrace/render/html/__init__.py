"""The self-contained HTML page, with a module for each of its sections."""
