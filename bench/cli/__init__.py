"""The command line: each command, the dry run, the progress bar and the MLflow UI."""
