"""The lines under a table."""

from collections.abc import Iterator, Sequence

from reports.analysis import flags, lines, published
from reports.analysis.lines import Line
from reports.records import Record
from reports.render.tables import grouped
from reports.rows import AUDIT, BLOCK, DRAWS, STORED, Row


def notes(records: list[Record], rows: Sequence[Row] = ()) -> list[str]:
    return [*on_method(records, rows), *on_flags(records).values(), *on_failures(records)]


def on_method(records: list[Record], rows: Sequence[Row] = ()) -> list[str]:
    found = [
        f"Left out, {row.model_title or row.model} / {row.title or row.defense}: {row.skipped}."
        for row in rows
        if row.skipped
    ]
    table = lines.of(records)
    found += [
        f"So far: the first {r['n']:,} of {planned:,} images." for r in records if (planned := r.get("planned_n"))
    ]
    if any(record["split"] == "val" for record in records):
        found.append(
            "Validation split: training images that no defence was fitted on. The model itself may have been trained "
            "on them, so use these figures to choose parameters, and report those of the test split."
        )
    found += [f"Defences were fitted on {count:,} training images." for r in records if (count := r["train_n"])]
    if any(record["published"] for record in records):
        found.append(f"Figures in parentheses are published, not measured here: {published.SOURCE}.")
    for name, what in ((AUDIT, "the audit"), (STORED, "attacks that earlier runs stored")):
        if any(name in record["correct"] for record in records):
            found.append(f"The worst case also counts {what}, so it can be lower than every other column.")
    found += [*_on_seeds(table), *_on_comparisons(table), *_on_draws(table), *_on_refusals(table), *_on_attacker(table)]
    found += _on_figures(table)
    found += _on_hardware(table)
    return list(dict.fromkeys(found))


def on_flags(records: list[Record]) -> dict[str, str]:
    raised = {name for record in records for name in record["flags"]}
    found = {name: f"{name}: {text}" for name, text in flags.EXPLANATIONS.items() if name in raised}
    if tied := [record for record in records if "tied-logits" in record["flags"]]:
        counts = (f"{each['model_label']} / {each['label']}, {each.get('ties')} of {each['n']}" for each in tied)
        found["tied-logits"] += f" Ties: {'; '.join(dict.fromkeys(counts))}."
    return found


def on_failures(records: list[Record]) -> list[str]:
    found = []
    for record in records:
        for cause in dict.fromkeys(record["failed"].values()):
            names = ", ".join(name for name, other in record["failed"].items() if other == cause)
            found.append(f"Failed: {record['model_label']} / {record['label']} / {names}: {cause}")
        for name, count in (record.get("ignored", {}) | record.get("invalid", {})).items():
            where = f"{record['model_label']} / {record['label']} / {name}"
            examples = f"all its {count:,}" if name in record.get("invalid", ()) else f"{count:,} of its"
            found.append(f"Invalid: {where}: {examples} examples lie outside [0, 1] or the eps ball.")
    if any(set(record["pending"]) - {AUDIT} for record in records):
        found.append("Some cells are unfinished and so empty. The same command resumes them.")
        if any(record["n"] > BLOCK for record in records):
            found.append("`report --so-far` shows the images that every row has finished.")
    return list(dict.fromkeys(found))


def _on_seeds(table: list[Line]) -> Iterator[str]:
    seeds = [", ".join(str(seed) for seed in sorted(record["seed"] for record in line.records)) for line in table]
    if len(set(seeds)) > 1:
        for each in dict.fromkeys(seeds):
            names = dict.fromkeys(line.name for line, own in zip(table, seeds, strict=True) if own == each)
            yield f"Seeds {each}: {', '.join(names)}."
        yield "Figures are the mean ± sd over a row's seeds. A comparison uses the seeds that both rows have."
    elif table and len(table[0].records) > 1:
        yield f"Figures are the mean ± sd over seeds {seeds[0]}."


def _on_comparisons(table: list[Line]) -> Iterator[str]:
    for group in grouped(table, lambda line: lines.group_of(line.first)).values():
        first = group[0].first
        base = next((line for line in reversed(group) if line.first["defense"] == first["baseline"]), None)
        if base is None:
            yield f"Rows with no verdict lack a {first['baseline']} that ran on the same images and attacks."
        elif any(line.compared for line in group):
            several = any(line.compared and line.compared["joint"] for line in group)
            test = "exact sign-flip test over images, all seeds together" if several else "exact McNemar test"
            yield f"Change: worst case minus that of {base.name}, in points. Verdict: {test}, Holm-corrected, at 5%."
            if extra := first["comparisons"] - (len(group) - 1):
                yield f"The correction also counts {extra} other value(s) of these defences, tried on the same split."
    if any(line.verdict == "unverified" for line in table):
        yield "unverified: a gain that the audit could neither remove nor vouch for."
    if any(line.verdict == "proven" for line in table):
        yield "proven: its certified images alone beat those that the baseline keeps under attack."


def _on_hardware(table: list[Line]) -> Iterator[str]:
    machines = grouped(table, lambda line: line.first["timing"]["hardware"] if line.first["timing"] else "")
    for hardware in filter(None, machines):
        names = dict.fromkeys(map(_place, machines[hardware]))
        yield f"Timed on {hardware}" + (f": {'; '.join(names)}." if len(machines.keys() - {""}) > 1 else ".")


def _on_figures(table: list[Line]) -> Iterator[str]:
    for line in table:
        for figure in line.first.get("figures", {}).values():
            if "note" in figure:
                yield figure["note"]
            if "remark" in figure:
                yield f"{_place(line)}: {figure['remark']}"


def _on_draws(table: list[Line]) -> Iterator[str]:
    for line in table:
        draws = [each for record in line.records if (each := (record["draws"] or {}).get("worst"))]
        if len(draws) == len(line.records):
            totals = zip(*((each["mean"], each["majority"], each["worst"]) for each in draws), strict=True)
            mean, majority, worst = (100 * sum(counts) / len(draws) / line.first["n"] for counts in totals)
            yield (
                f"{_place(line)}, worst case over {DRAWS} draws: "
                f"{mean:.1f} on average, {worst:.1f} in all, and {majority:.1f} by majority, which the verdict uses."
            )


def _on_refusals(table: list[Line]) -> Iterator[str]:
    if any(line.first.get("refused") is not None for line in table):
        yield "Refused: the share of clean images, which count as wrong. An attack must get a wrong class accepted."
    if any(line.first["defense"].startswith("confidence (like") and line.first.get("refused") == 0 for line in table):
        yield "A confidence row that refuses no clean image still refuses any margin below the smallest clean one."
    outcomes = {
        "better": "beats",
        "proven": "is proven to beat",
        "worse": "does worse than",
        "no evidence": "isn't shown to beat",
        "unverified": "has an unverified lead over",
    }
    for line in table:
        if controls := [each for record in line.records if (each := record.get("control"))]:
            change = 100 * sum(each["comparison"]["change"] for each in controls) / len(controls)
            yield (
                f"{_place(line)} {outcomes[controls[0]['verdict']]} a threshold on confidence that refuses as many "
                f"clean images: {change:+.1f} points, p = {controls[0]['comparison']['p_adjusted']:.2g}."
            )


def _on_attacker(table: list[Line]) -> Iterator[str]:
    for line in table:
        if (tries := line.first.get("tries")) and "randomized" in line.flags:
            yield f"A random defence keeps an image, clean or attacked, only if none of {tries} answers is wrong."
    for line in table:
        found = [each for record in line.records if (each := record.get("poisoned"))]
        if found:
            yield "Poisoned: the accuracy on a batch's untouched images. It is no part of the worst case."
        if found and found[0]["batch"]:
            n = sum(each["n"] for each in found)
            clean = 100 * sum(each["clean"] for each in found) / n
            noise = 100 * sum(each["noise"] for each in found) / n
            yield (
                f"{line.first['model_label']} / {line.name}, in batches of {found[0]['batch']}: those images score "
                f"{clean:.1f} with no poison, and {noise:.1f} beside noise."
            )
            if "stateful" in line.flags:
                yield "One batch is poisoned at a time. What poison does to a memory over many batches isn't measured."


def _place(line: Line) -> str:
    return f"{line.first['model_label']} / {line.name} at {line.first['eps']}"
