"""From per-image results to counts, intervals, flags and verdicts."""
