"""The working-set curve as terminal text, JSON and a section of the HTML page."""
