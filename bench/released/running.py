"""Released ways to run and read an experiment that our own code no longer takes, each in terms of today's."""

from collections.abc import Sequence

from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan
from bench.store.store import Store
from bench.views.results import of_model
from reports.rows import Row


def load_rows(
    store: Store, manifest: Manifest, with_pictures: bool = False, plans: Sequence[ModelPlan | None] | None = None
) -> list[Row]:
    """`plans` are the stored ones by default."""
    numbered = enumerate(store.plans(manifest) if plans is None else plans)
    return [row for model, plan in numbered for _, row in of_model(store, manifest, model, plan, with_pictures)]
