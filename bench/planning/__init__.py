"""All that comes before the attacks: validation, fits, the preflight, timing, and the choice of attacks."""
