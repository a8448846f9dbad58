"""Loading a classifier, putting it under a defence, and judging its predictions."""
