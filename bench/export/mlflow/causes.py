"""Says why MLflow failed, in words that name the cure and no password."""

import re

from attacks.faults import one_line
from bench.errors import InputError


def explain(error: Exception, experiment: str, max_detail: int = 200) -> str:
    """A sentence or two for the user on why a call to MLflow failed, and what to do about it.

    Args:
        error: What the call raised.
        experiment: The name of the MLflow experiment that was being written to.
        max_detail: How many characters of the error's own message to quote.
    """
    if isinstance(error, InputError):  # one of ours, which is worded for the user already
        return str(error)
    detail = without_password(one_line(error))[:max_detail]
    match getattr(error, "error_code", None):
        case "UNAUTHENTICATED" | "CUSTOMER_UNAUTHORIZED":
            return (
                "MLflow's server doesn't know you. "
                "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
            )
        case "PERMISSION_DENIED":
            return (
                f"MLflow's server denies you permission to write to the experiment {experiment!r} ({detail}). "
                "Set MLFLOW_EXPERIMENT_NAME to one of your own, or ask its owner."
            )
        case "INVALID_PARAMETER_VALUE" | "RESOURCE_DOES_NOT_EXIST" | "FEATURE_DISABLED" | "BAD_REQUEST":
            return f"MLflow refused ({detail})."
    if isinstance(error, ImportError):
        return f"MLflow needs a package for this address ({detail}). Install it."
    return f"MLflow is out of reach ({detail})."


def without_password(text: str) -> str:
    """`text` with stars for the password in each address like scheme://user:password@host, to make it fit to print."""
    return re.sub(r"(://[^/:\s]*):[^/\s]*@", r"\1:***@", text)
