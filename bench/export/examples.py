"""`report --format examples`: each row's adversarial images, in a file that the attack `examples@file=` reads."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from bench.data.split import Split
from bench.errors import InputError
from bench.evaluation.judge import perturbed
from bench.export.bundle import Bundle
from bench.export.reopening import reopened, was_given_as_object
from bench.machine.files import replacing
from bench.results import row_keys
from bench.store.cell_folder import CellFolder, DamagedError, Floats
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store


def write(store: Store, manifests: list[Manifest]) -> Iterator[Path]:
    """Writes an .npz file of adversarial images for each row of these experiments, and yields its path.

    The store holds only perturbations, so each model's clean images are loaded again.
    """
    bundle = Bundle.at(store)
    for manifest in manifests:
        _require_examples(manifest)
        with reopened(store, manifest, torch.device("cpu"), bundle) as run:
            for model_index, plan in enumerate(store.plans(manifest)):
                if plan is None:
                    continue
                for row in plan.rows:
                    if not row.columns:
                        continue
                    model_and_data = run.model_and_data(model_index)
                    deltas = _successful_perturbations(store, plan, row, model_and_data.n)
                    path = store.root / "report/examples" / _file_name(manifest, model_index, plan, row)
                    _save_images(path, model_and_data.test, deltas)
                    yield path


def _require_examples(manifest: Manifest) -> None:
    """Raises InputError unless an experiment kept its adversarial examples, and its clean images can be read again."""
    if not manifest.experiment.evidence:
        raise InputError("No adversarial images were kept. Run it in another --out without --no-evidence.")
    if any(was_given_as_object(spec) for spec in manifest.experiment.models):
        raise InputError("Its images were passed to `evaluate`, so no file holds them. Run it from the command line.")


def _successful_perturbations(store: Store, plan: ModelPlan, row: RowPlan, n: int) -> dict[int, Floats]:
    """By the image's index, one perturbation for each of the first n images that an attack broke within the row's eps.

    Those that were found for the same defended model at a smaller eps count too.
    """
    rows = [other for other in plan.rows if other is row or other.leads_up_to(row)]
    cells = [cell for other in rows for cell in other.attack_cells()]
    deltas: dict[int, Floats] = {}
    for cell in cells:
        for index, delta in _perturbations_in(store.cell(cell.key), n, row.threat.radius):
            deltas.setdefault(index, delta)
    return deltas


def _perturbations_in(folder: CellFolder, n: int, eps: float) -> Iterator[tuple[int, Floats]]:
    """The index and the perturbation of each of the first n images that one attack's stored results break at `eps`."""
    for start, stop in folder.covering(0, n):
        try:
            block = folder.read(start, stop)
            examples = folder.examples((start, stop))
        except DamagedError as error:
            raise InputError(f"{error}. The same `run` command makes it again.") from None
        if block is None or examples is None:
            continue
        is_broken = block.within(eps).predictions != block.labels
        for index, delta in zip(examples.indices.tolist(), examples.deltas, strict=True):
            if index < n and is_broken[index - start]:
                yield index, delta


def _save_images(path: Path, test: Split, deltas: dict[int, Floats]) -> None:
    """Adds `deltas` to the `test` images with those indices, and saves them with their indices and labels as .npz."""
    in_order = sorted(deltas)
    indices = torch.tensor(in_order, dtype=torch.long)
    if deltas:
        stacked = torch.from_numpy(np.stack([deltas[index] for index in in_order]))
        images = perturbed(test.images(indices), stacked)
    else:
        images = torch.zeros(0, *test.shape)
    with replacing(path) as file:
        np.savez(file, images=images.numpy(), index=indices.numpy(), labels=test.labels[indices].numpy())


def _file_name(manifest: Manifest, model_index: int, plan: ModelPlan, row: RowPlan, max_length: int = 150) -> str:
    """The name of a row's file of examples: its model, defence and threat, then the start of its id as JSON has it.

    The part before the id is made safe for any file system, and cut to its last `max_length` characters.
    """
    description = f"{manifest.row_name(model_index, row.defense)} {row.threat.norm} {row.threat.eps}"
    safe_description = re.sub(r"[^A-Za-z0-9.]+", "-", description).strip("-.")
    row_id = row_keys.id_of(manifest, model_index, plan, row)
    return f"{safe_description[-max_length:]}-{row_id[:8]}.npz"
