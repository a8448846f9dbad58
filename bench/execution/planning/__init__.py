"""Decides what work an experiment consists of: fits and probes each row, chooses its attacks, and plans its audit."""
