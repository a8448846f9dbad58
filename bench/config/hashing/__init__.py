"""Decides when a stored result may be reused. docs/reuse.md gives the rules."""
