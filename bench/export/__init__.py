"""Takes results out of the results folder: to MLflow, and into bundles that a reviewer can verify."""
