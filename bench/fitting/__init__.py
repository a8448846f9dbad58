"""Fits defences, and extracts the training features that they share."""
