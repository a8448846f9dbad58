"""The attack `evade`, which gets mistakes past a detector, and the audit's test of it."""
