"""Output formats for the results of `analysis`: terminal text, JSON, CSV and HTML."""
