"""Reads the store into table rows, progress and MLflow runs. Nothing here imports torch."""
