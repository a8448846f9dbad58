"""Builds the defended model that a row was planned with, in any process, and makes sure that it is that one."""

from dataclasses import replace

from bench.errors import PLUGIN_ERRORS
from bench.evaluation import behaviour_probe
from bench.execution.run import Run
from bench.fitting.fitter import run_fit
from bench.fitting.shared_work import SharedWork
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store import states
from bench.store.cache import Cache
from bench.store.cell_folder import DamagedError
from bench.store.notes import Probe
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import missing_or_damaged


class ChangedError(Exception):
    """A defended model is no longer the one that its row was planned with."""


def defended_model(run: Run, model_index: int, plan: ModelPlan, row: RowPlan) -> DefendedModel:
    """Rebuilds `row`, one defence on one model at one eps, from its stored fit, so that any worker can attack it.

    A user's defence is fitted again if its `fit` leaves more behind than the tensors that it returns.

    Raises:
        DamagedError: The stored fit can't be read.
        ChangedError: The model doesn't behave as it did when the row was planned.
    """
    model_and_data = run.model_and_data(model_index)
    plugin = run.plugins.defenses[row.defense]
    state_file = run.store.state_file(row.state_key)
    fitted = states.load(state_file, run.runtime.device)
    if fitted is None:
        raise DamagedError(f"{state_file} is {missing_or_damaged(state_file)}; the same `run` command makes it again")
    # The key has a batch size only if an output depends on other images, and then that size must be used.
    runtime = replace(run.runtime, batch_size=row.key.batch_size or run.runtime.batch_size)

    def build() -> DefendedModel:
        """The base model wrapped in the defence with its stored tensors, and this process's own fit if it has one."""
        return DefendedModel(
            runtime,
            model_and_data,
            plugin.fitted_instances.get(row.classifier, plugin.instance),
            fitted.state,
            plugin.declared,
            row.traits,
            plan.baseline.traits,
            # What attacks have learned about this model, such as a Jacobian, so that later ones can reuse it.
            learned=model_and_data.learned_about((row.classifier, runtime.precision, row.key.batch_size)),
        )

    # `classifier` is a defended model's id, and `plan.baseline` is the row of the undefended model.
    if not plugin.built_in:
        # A fit that keeps what it learns on the defence object must be repeated once in each process.
        needs_fit = row.fits_in_place and row.classifier not in plugin.fitted_instances
        # Its fit may also have kept something in a global, which only a comparison of outputs shows.
        if not needs_fit and _behaves_as_planned(run, build(), row):
            return build()
        # The fit may read cached training features, but must overwrite nothing that is stored.
        work = SharedWork(Cache(run.store, writes=False), model_and_data, run.runtime, plan.baseline.classifier)
        plugin.fitted_instances[row.classifier] = run_fit(plugin, work, row.threat).defense
    require_unchanged(run, build(), row)
    return build()


def require_unchanged(run: Run, defended: DefendedModel, row: RowPlan) -> None:
    """Raises `ChangedError` if a model's outputs on a few fixed images differ from those stored when the run began.

    Otherwise a defence that was edited or retrained during a run would mix two models' results. `row` is its entry in
    the run's plan, with its id as `classifier`. It passes where no comparison is possible: no outputs are stored, or
    they needn't repeat under one seed on this hardware.
    """
    stored = run.store.load(f"probes/{row.classifier}", Probe)
    # A defence whose state "leaks" keeps it outside its module, so its outputs depend on all earlier calls.
    if stored is None or not stored.behaviour.repeatable or row.traits.memory == "leaks":
        return
    draws_other_numbers = stored.behaviour.platform != devices.platform_of(run.runtime.device)
    if row.traits.randomized and draws_other_numbers:
        return
    if not behaviour_probe.shows_no_change(stored.behaviour, behaviour_probe.observe(defended), defended):
        raise ChangedError(
            "it no longer gives the outputs that it gave when the run began, so its code or something that it "
            "reads has changed, or its fit doesn't repeat"
        )


def _behaves_as_planned(run: Run, defended: DefendedModel, row: RowPlan) -> bool:
    """Whether a model that was rebuilt from its stored fit runs, and gives the outputs stored for `row`.

    If not, the caller fits the defence again.
    """
    try:
        require_unchanged(run, defended, row)
    except PLUGIN_ERRORS:
        return False
    return True
