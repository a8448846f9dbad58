from dataclasses import replace

from attacks.base import Context
from bench.experiment.declarations import AttackDeclaration
from bench.models.defended import Defended


def with_requests(context: Context, declared: AttackDeclaration, model: Defended) -> Context:
    """`context` with what an attack has declared that it needs."""
    if declared.watches_base:
        context = replace(context, watched=model.watched())
    if declared.source_model:
        context = replace(
            context, source=model.subject.source(declared.source_model).as_target(model.runtime.batch_size)
        )
    return context
