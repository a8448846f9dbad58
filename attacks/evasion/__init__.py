"""Gets mistakes past a detector."""
