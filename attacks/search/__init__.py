"""The searches on the margin loss behind `fast`, `transfer`, `--curve` and the audit."""
