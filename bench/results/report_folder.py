"""Makes and saves the files of a report: the HTML page with its provenance, the plots and the tables."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.machine.files import write_atomically
from bench.store.manifest import Manifest
from bench.store.store import Store
from reports.result import Result


def render(
    store: Store, manifest: Manifest | None, results: list[Result], columns: Sequence[str] | None = None
) -> dict[str, bytes]:
    """Makes a report's files in memory, by name: the HTML page, plots and tables, for `save`, a zip file or MLflow.

    Args:
        store: The results folder.
        manifest: The experiment that the results come from. None if they are those of the whole folder.
        results: The results, with their verdicts and their adversarial examples to picture.
        columns: The columns to show, as names from `tables.choices`. By default, all that were measured.
    """
    from reports.render import page  # Matplotlib takes a second to import

    provenance = _provenance(store, manifest) if manifest else _provenance_of_folder(store)
    return page.report_files(results, provenance, columns)


def save(files: dict[str, bytes], folder: Path) -> Path:
    """Writes a report's files to `folder`, and removes an earlier report's other plots. Returns the page's path."""
    from reports.render import page  # Matplotlib takes a second to import

    for name in page.OPTIONAL_FILES - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return folder / page.PAGE


def _provenance(store: Store, manifest: Manifest) -> dict[str, object]:
    """The facts that one experiment's HTML report lists at its end, so that a reader can reproduce it.

    They are its command and settings, the libraries' versions, and hashes of its weights and data.
    """
    experiment = manifest.experiment
    provenance: dict[str, object] = {"experiment": manifest.command_id}
    if manifest.command:
        provenance["command"] = shlex.join(manifest.command)
    provenance |= {
        "started": f"{np.datetime64(int(manifest.started), 's')} UTC",
        "attacks": ", ".join(attack.label for attack in experiment.attacks) or "none",
        "training images for fits": experiment.train_n or "all",
        "seed": ", ".join(map(str, experiment.seeds or [experiment.seed])),
        "search precision": experiment.precision,
    }
    # The libraries' versions are stored in each model's plan, so the first that exists gives them.
    provenance |= next((plan.versions for plan in store.plans(manifest) if plan), {})
    for spec, facts in zip(experiment.models, manifest.models, strict=True):
        hashes = f"weights {facts.weights[:12]}, {experiment.split} data {facts.data[:12]}"
        provenance[f"{spec.dataset} / {spec.label}"] = hashes
    return provenance


def _provenance_of_folder(store: Store) -> dict[str, object]:
    """The facts that end the HTML report of a whole results folder, so that a reader can reproduce each run.

    By each `run` command's id, one line gives its settings, versions and the hashes of its inputs.
    """
    lines: dict[str, object] = {}
    # A command has a manifest for each seed, and the first one lists all the seeds.
    for first_seed, *_ in store.commands():
        facts = _provenance(store, first_seed)
        lines[first_seed.command_id] = "; ".join(f"{name}: {value}" for name, value in facts.items())
    return lines
