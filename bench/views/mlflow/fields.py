"""What a table row becomes in MLflow: parameters, metrics and tags."""

import re

from reports.analysis import account, flags, summary
from reports.records import Record


def names(records: list[Record]) -> dict[str, str]:
    """By row id: the model's label and the defence's, then whatever else tells the row from the others."""
    further = {
        "eps": len({(record["norm"], record["eps"]) for record in records}) > 1,
        "seed": len({record["seed"] for record in records}) > 1,
    }
    found = {}
    for record in records:
        parts = [f"{record['model_label']} / {record['label']}"]
        if further["eps"]:
            parts.append(f"{record['norm']} {record['eps']}")
        if further["seed"]:
            parts.append(f"seed {record['seed']}")
        if record["split"] == "val":
            parts.append("val")
        found[record["id"]] = ", ".join(parts)
    return found


def params(record: Record) -> dict[str, object]:
    found = summary.pick(record, "dataset", "model", "defense", "norm", "eps", "n", "seed", "precision", "split")
    found |= {f"params.{name}": value for name, value in record["params"].items()}
    return found | {f"fitted.{name}": value for name, value in record["fitted"].items()}


def metrics(record: Record) -> dict[str, float]:
    found = {f"accuracy/{name}": 100 * count / record["n"] for name, count in record["correct"].items()}
    if timing := record["timing"]:
        batched, single = timing["batched"], timing["single"]
        found |= {
            "cost/latency_ms": batched["median_ms"],
            "cost/overhead": batched["overhead"],
            "cost/latency_iqr_ms": batched["iqr_ms"],
            "cost/peak_memory_mb": timing["peak_memory_mb"],
            "cost/batch1_median_ms": single["median_ms"],
            "cost/batch1_iqr_ms": single["iqr_ms"],
            "cost/batch1_overhead": single["overhead"],
        }
    found |= {f"cost/{name}_passes": count for name, count in (record["passes_per_prediction"] or {}).items()}
    if comparison := record["comparison"]:
        found |= {
            "change/points": 100 * comparison["change"],
            "change/low": 100 * comparison["interval"][0],
            "change/high": 100 * comparison["interval"][1],
            "change/won": comparison["won"],
            "change/lost": comparison["lost"],
            "change/p_adjusted": comparison["p_adjusted"],
        }
    if audit := record["audit"]:
        found |= {"audit/claimed": audit["claimed"], "audit/remaining": audit["remaining"]}
        found |= {f"audit/fell to {title}": count for title, count in audit["taken"].items()}
    for name, draws in (record["draws"] or {}).items():
        found[f"draws/{name} mean"] = 100 * draws["mean"] / record["n"]
        found[f"draws/{name} worst"] = 100 * draws["worst"] / record["n"]
    found |= {f"passes/{name}": sum(counts.values()) for name, counts in record["passes"].items()}
    found |= {f"published/{name}": figure for name, figure in (record["published"] or {}).items()}
    return found | {f"seconds/{name}": seconds for name, seconds in record["seconds"].items()}


def tags(record: Record) -> dict[str, str]:
    found = {"verdict": record["verdict"] or "", "flags": ", ".join(record["flags"])}
    found |= {"label": record["label"], "model_label": record["model_label"], "baseline": record["baseline"]}
    found["hardware"] = record["timing"]["hardware"] if record["timing"] else ""
    if audit := record["audit"]:
        found |= {"audit": audit["text"], "audit.tests": "\n".join(account.describe_tests(audit["checks"]))}
    found |= {f"flag.{name}": flags.EXPLANATIONS.get(name, "") for name in record["flags"]}
    found |= {f"failed.{name}": cause for name, cause in record["failed"].items()}
    return found | {f"version.{name}": version for name, version in record["versions"].items()}


def safe(name: str) -> str:
    """MLflow rejects most punctuation in a name, and anything that reads as a relative path."""
    section, slash, rest = name.partition("/")
    return re.sub(r"[^\w. -]|\.\.", "_", section) + slash + re.sub(r"[^\w. -]|\.\.", "_", rest)[-200:]
