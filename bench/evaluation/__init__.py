"""Runs models on images: the judge, the preflight, and one module for each kind of result."""
