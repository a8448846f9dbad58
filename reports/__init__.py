"""From per-image results to statistics, tables and plots. Nothing here imports torch."""
