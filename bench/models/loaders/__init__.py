"""One file for each source of models."""
