"""Reads the store into Results, with one module for each kind of result. Nothing here imports torch."""
