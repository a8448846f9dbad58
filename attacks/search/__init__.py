"""The search behind `fast`, `transfer` and the audit."""
