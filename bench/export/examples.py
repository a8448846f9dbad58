"""`report --format examples`: each row's adversarial images, in a file that the attack `examples@file=` reads."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench.data.split import Split
from bench.errors import InputError
from bench.evaluation.judge import perturbed
from bench.export.reopening import load_test_images
from bench.machine.files import replacing
from bench.results import row_keys
from bench.store.cell_folder import CellFolder, DamagedError, Floats
from bench.store.manifest import Manifest, ModelFacts
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store


def write(store: Store, manifests: list[Manifest], is_trusted: Callable[[], bool]) -> Iterator[Path]:
    """Saves the adversarial images of each defence and eps in these experiments as an .npz file, and yields its path.

    Users can view them, or try them on another defence. The results folder holds only the perturbations, so each
    model's clean images are loaded again. `is_trusted` is asked if that would run a bundle's code.
    """
    for manifest in manifests:
        require_evidence(manifest)
        for model_index, plan in enumerate(store.plans(manifest)):
            if plan is None:  # this model has no readable record of its attacks
                continue
            test = load_test_images(store, manifest, model_index, is_trusted)
            for row in plan.rows:
                if not row.columns:  # this defence was left out, or failed before any attack
                    continue
                images, labels, indices = rebuild(store, plan, row, manifest.models[model_index], test)
                path = store.root / "report/examples" / _file_name(manifest, model_index, plan, row)
                with replacing(path) as file:  # the file appears only once it is complete
                    np.savez(file, images=images.numpy(), index=indices.numpy(), labels=labels.numpy())
                yield path


def require_evidence(manifest: Manifest) -> None:
    """Raises InputError unless an experiment has kept its perturbations, which `--no-evidence` discards."""
    if not manifest.experiment.evidence:
        raise InputError("No adversarial images were kept. Run it in another --out without --no-evidence.")


def rebuild(
    store: Store, plan: ModelPlan, row: RowPlan, facts: ModelFacts, test: Split, only: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """A row's adversarial images, their true labels, and their indices in the user's data, in that order.

    Given the position of `only` one image, the others are left out.
    """
    deltas = _successful_perturbations(store, plan, row, row.settled_at or facts.n)
    positions = torch.tensor([each for each in deltas if only in (None, each)], dtype=torch.long)
    indices, order = torch.tensor([facts.index_in_data(each) for each in positions.tolist()], dtype=torch.long).sort()
    positions = positions[order]
    if not len(positions):
        return torch.zeros(0, *test.shape), test.labels[positions], indices
    stacked = torch.from_numpy(np.stack([deltas[position] for position in positions.tolist()]))
    return perturbed(test.images(positions), stacked), test.labels[positions], indices


def _successful_perturbations(store: Store, plan: ModelPlan, row: RowPlan, n: int) -> dict[int, Floats]:
    """One successful perturbation for each of the first n images that any attack broke, by index, for users to export.

    `row` is one defended model at one eps. Perturbations that were found for the same model at a smaller eps count too,
    as they also lie within this one. A random defence's image gets the one that was chosen for its worst case.
    """
    deltas: dict[int, Floats] = {}
    merits: dict[int, float] = {}
    for cell in plan.cells_against(row):
        for index, delta, merit in _perturbations_in(store.cell(cell.key), n, row):
            if index not in deltas or merit > merits[index]:
                deltas[index] = delta
                merits[index] = merit
    return deltas


def _perturbations_in(folder: CellFolder, n: int, row: RowPlan) -> Iterator[tuple[int, Floats, float]]:
    """Yields the index, perturbation and merit of each example that one attack stored for the first n images.

    `folder` holds that attack's results. A minimum-norm attack also stores perturbations beyond the eps of `row`, which
    are skipped. Only a random defence's examples differ in merit: they needn't break their images, only harm them.
    """
    for start, stop in folder.covering(0, n):  # the range of each stored file that has any of the first n images
        try:
            block = folder.read(start, stop)
            examples = folder.examples((start, stop))
        except DamagedError as error:
            raise InputError(f"{error}. The same `run` command makes it again.") from None
        if block is None or examples is None:  # its predictions or its perturbations weren't stored
            continue
        block = block.within(row.threat.radius)  # larger perturbations count as correct
        for index, delta in zip(examples.indices.tolist(), examples.deltas, strict=True):
            position = index - start
            if index < n and row.key.draws and block.votes:
                yield index, delta, float(block.votes.merits[position])
            elif index < n and block.predictions[position] != block.labels[position]:
                yield index, delta, 0


def _file_name(manifest: Manifest, model_index: int, plan: ModelPlan, row: RowPlan, max_length: int = 150) -> str:
    """The name for the .npz file of one defence's adversarial images at one eps: its model, defence, norm and eps.

    That is made safe for any file system, and cut to its last `max_length` characters. The start of the result's id
    follows, as in the JSON report, to keep the names distinct.
    """
    description = f"{manifest.row_name(model_index, row.defense)} {row.threat.norm} {row.threat.eps}"
    safe_description = re.sub(r"[^A-Za-z0-9.]+", "-", description).strip("-.")
    row_id = row_keys.id_of(manifest, model_index, plan, row)
    return f"{safe_description[-max_length:]}-{row_id[:8]}.npz"
