"""Takes results out of the folder: to MLflow, and in bundles that a reviewer can verify."""
