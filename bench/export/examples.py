"""`report --format examples`: each row's adversarial images, in a file that `examples@file=` reads."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from bench.errors import InputError
from bench.evaluation.judge import perturbed
from bench.export.verify import opened
from bench.machine.files import replacing
from bench.results import row_keys
from bench.store.cell_folder import DamagedError, Floats
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store

MAX_NAME = 150


def write(store: Store, manifests: list[Manifest]) -> Iterator[Path]:
    for manifest in manifests:
        if not manifest.experiment.evidence:
            raise InputError("No adversarial images were kept. Run it in another --out without --no-evidence.")
        if any(spec.source.startswith("<") for spec in manifest.experiment.models):
            raise InputError(
                "Its images were passed to `evaluate`, so no file holds them. Run it from the command line."
            )
        with opened(store, manifest, torch.device("cpu")) as loaded:
            for model, plan in enumerate(store.plans(manifest)):
                for row in (row for row in plan.rows if row.columns) if plan else ():
                    assert plan is not None
                    model_and_data = loaded.loader.unchanged(model, manifest.models[model])
                    deltas = dict(sorted(_deltas(store, plan, row, model_and_data.n).items()))
                    index = torch.tensor(list(deltas), dtype=torch.long)
                    images = torch.zeros(0, *model_and_data.test.shape)
                    if deltas:
                        images = perturbed(
                            model_and_data.test.images(index), torch.from_numpy(np.stack(list(deltas.values())))
                        )
                    with replacing(path := store.root / "report/examples" / _name(manifest, model, plan, row)) as file:
                        np.savez(
                            file,
                            images=images.numpy(),
                            index=index.numpy(),
                            labels=model_and_data.test.labels[index].numpy(),
                        )
                    yield path


def _deltas(store: Store, plan: ModelPlan, row: RowPlan, n: int) -> dict[int, Floats]:
    """One for each image that an attack broke within the row's eps."""
    found: dict[int, Floats] = {}
    for cell in (
        cell for other in plan.rows if other is row or other.leads_up_to(row) for cell in other.attack_cells()
    ):
        folder = store.cell(cell.key)
        for span in folder.covering(0, n):
            try:
                block = folder.read(*span)
                examples = folder.examples(span)
            except DamagedError as error:
                raise InputError(f"{error}. The same `run` command makes it again.") from None
            if block and examples:
                broken = block.within(row.threat.radius).predictions != block.labels
                for index, delta in zip(examples.indices.tolist(), examples.deltas, strict=True):
                    if index < n and broken[index - span[0]]:
                        found.setdefault(index, delta)
    return found


def _name(manifest: Manifest, model: int, plan: ModelPlan, row: RowPlan) -> str:
    """It ends in the start of the row's id, as JSON has it."""
    words = re.sub(
        r"[^A-Za-z0-9.]+", "-", f"{manifest.row_name(model, row.defense)} {row.threat.norm} {row.threat.eps}"
    )
    return f"{words.strip('-.')[-MAX_NAME:]}-{row_keys.id_of(manifest, model, plan, row)[:8]}.npz"
