"""What a table row becomes in MLflow: parameters, metrics and tags."""

import re

from bench.config.experiment import ATTACKER
from bench.config.hashing.keys import key_of
from reports.analysis import account, curves, figures, flags, lines, summary
from reports.records import Record

# MLflow's own charts are in the order of their names, and this comes before `accuracy/apgd-ce`.
FIRST = "1 Worst case/worst"


def params(record: Record) -> dict[str, object]:
    found = summary.pick(record, "dataset", "model", "defense", "norm", "eps", "n", "seed", "precision", "split")
    found["n"] = _final_n(record)  # a parameter can't change
    found |= summary.pick(record, *(name for name in (*ATTACKER, "attacks") if record.get(name)))
    found |= {f"params.{name}": value for name, value in record["params"].items()}
    return found | {f"fitted.{name}": value for name, value in record["fitted"].items()}


def metrics(record: Record) -> dict[str, float]:
    found = {
        each.metric: each.value for each in figures.of(record) if each.metric and isinstance(each.value, int | float)
    }
    found["eps"] = record["radius"]  # the parameter is text
    return found | ({FIRST: found["accuracy/worst"]} if "accuracy/worst" in found else {})


def series(record: Record) -> dict[str, list[float]]:
    """Metrics with a value for each step: the curve and its band, from eps 0 to the largest."""
    curve = curves.of_line(lines.Line([record], ""))
    parts = {"accuracy": curve.percents, "low": curve.low, "high": curve.high, "eps": curve.eps} if curve else {}
    return {f"curve/{name}": values.tolist() for name, values in parts.items()}


def key(record: Record) -> str:
    """One run stands for a row under one baseline."""
    return key_of(lines.key_of(record)._replace(n=_final_n(record)), record["baseline"])


def _final_n(record: Record) -> int:
    return record.get("planned_n") or record["n"]


def tags(record: Record) -> dict[str, str]:
    found = {"verdict": record["verdict"] or "", "flags": ", ".join(record["flags"])}
    found |= {"label": record["label"], "model_label": record["model_label"], "baseline": record["baseline"]}
    found |= {"row": record["id"], "key": key(record)}
    found["hardware"] = record["timing"]["hardware"] if record["timing"] else ""
    if record.get("planned_n"):
        found["so_far"] = f"the first {record['n']} of {_final_n(record)} images"
    if audit := record["audit"]:
        found |= {"audit": audit["text"], "audit.tests": "\n".join(account.describe_tests(audit["checks"]))}
    found |= {f"verdict.{name}": verdict for name, verdict in figures.verdicts(record).items()}
    found |= {f"flag.{name}": flags.EXPLANATIONS.get(name, "") for name in record["flags"]}
    found |= {f"failed.{name}": cause for name, cause in record["failed"].items()}
    return found | {f"version.{name}": version for name, version in record["versions"].items()}


def safe(name: str) -> str:
    """MLflow rejects most punctuation in a name, and anything that reads as a relative path."""
    section, slash, rest = name.partition("/")
    return re.sub(r"[^\w. -]|\.\.", "_", section) + slash + re.sub(r"[^\w. -]|\.\.", "_", rest)[-200:]
