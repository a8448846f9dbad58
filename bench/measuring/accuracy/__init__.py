"""Accuracy, clean and under attack."""
