"""From samples to findings: one module for each kind, and the advisor that asks them all."""
