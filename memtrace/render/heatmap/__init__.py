"""The heat map, for a terminal and as an HTML page."""
