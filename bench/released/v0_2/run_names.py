"""How release 0.2 named MLflow's runs."""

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
        if record.get("planned_n"):
            parts.append(f"first {record['n']}")
        found[record["id"]] = ", ".join(parts)
    return found
