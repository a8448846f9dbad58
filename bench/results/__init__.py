"""Reads the store into results, with one module for each kind. Nothing here imports torch."""
