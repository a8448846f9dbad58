"""Gathers the results of one command or of many, decides which versions of them to show, and analyses those."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import product

from bench.config import baselines, registry
from bench.config.experiment import Named, ThreatSpec
from bench.config.hashing.keys import key_of
from bench.results import reading
from bench.results.stored import Pair
from bench.store import status
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan
from bench.store.record import Record
from bench.store.store import Store
from reports.analysis import summary
from reports.constants import BASELINE, BLOCK
from reports.key import RowKey
from reports.result import Result

Command = Sequence[Manifest]
"""The experiments of one `run` command: one for each seed."""
Plans = Sequence[ModelPlan | None]
"""One experiment's plans: one for each model, or None where that isn't planned yet."""
ValuesTried = dict[str, set[str]]
"""By `_search_space`, the names of the defences that were attacked, each of which spells out its parameters."""
OTHERS_TRIED = "tried"
"""The name of a bundle's record that holds an `OthersTried`."""


class OthersTried(Record):
    """The parameter settings that the author tried in experiments that a bundle leaves out. They count in p-values."""

    values: dict[str, list[str]] = {}
    """By `_search_space`, a stand-in for the name of each."""


def load(
    store: Store,
    commands: Sequence[Command],
    baseline: str | None = None,
    with_examples: bool = False,
    plans: Sequence[Plans] | None = None,
    tried: ValuesTried | None = None,
    everything: bool = False,
    so_far: bool = False,
    up_to: int | None = None,
) -> list[Result]:
    """Reads the results of some `run` commands, with their flags and verdicts, ready for a report in any format.

    Where a defence was run again under the same name and seed, the later result is shown.

    Args:
        store: The results folder.
        commands: The commands to read, oldest first.
        baseline: The defence to compare with. By default it is a single command's own, and `none` for several.
        with_examples: Whether to read how each image was broken too, and what the HTML page draws.
        plans: For a single command, each seed's lists of planned work, to use in place of the stored ones.
        tried: Every parameter setting that the folder's runs have attacked, which p-values are corrected for. By
            default, `values_tried` reads them.
        everything: Whether a defence that failed to be fitted in its last run also shows its results from before that.
        so_far: Whether to cut each command's results to the images that they have all finished, but to no fewer than
            the first `BLOCK` images.
        up_to: The most images to read, in whole blocks.
    """
    if tried is None:
        tried = values_tried(store)
    if baseline is not None:
        defenses = [defense for first_seed, *_ in commands for defense in first_seed.experiment.defenses]
        baseline = baselines.find(baseline, defenses)  # from what the user typed to the defence's own name
    elif len(commands) > 1:
        baseline = BASELINE  # commands may have had different ones, and a report needs one for all
    results = []
    for command in commands:
        latest_plans = plans or [store.plans(manifest) for manifest in command]
        max_n = max(BLOCK, status.finished_images(store, command, latest_plans)) if so_far else up_to
        if everything and (earlier_plans := _before_failures(latest_plans)):
            results += _read_command(store, command, earlier_plans, tried, with_examples, max_n, baseline)
        results += _read_command(store, command, latest_plans, tried, with_examples, max_n, baseline)
    _give_latest_names(results, commands)
    shown = _latest_versions(results)
    summary.analyse(shown)
    return _in_one_table(shown)


def _in_one_table(results: list[Result]) -> list[Result]:
    """Gives the rows that `--margin` stopped at different n one group, now that each has been compared at its own.

    The results that were read only for those comparisons are dropped.
    """
    by_key: dict[RowKey, Result] = {}
    for result in results:
        if result.is_context:
            continue
        if result.setup.margin:
            result.key = result.key._replace(n=result.setup.margin.max_n)
        # Two commands may have taken one baseline to different lengths.
        if result.key not in by_key or by_key[result.key].setup.n < result.setup.n:
            by_key[result.key] = result
    return list(by_key.values())


def values_tried(store: Store, only: Collection[str] | None = None) -> ValuesTried:
    """Every parameter setting of each defence that any run in a results folder has attacked, such as "rfi@k=20".

    p-values are corrected for them all, so that trying many settings and reporting the best gains nothing. `only` has
    the ids of the experiments to count, if not all.
    """
    others = store.load(OTHERS_TRIED, OthersTried) or OthersTried()
    tried: ValuesTried = defaultdict(set, {space: set(names) for space, names in others.values.items()})
    for manifest in store.readable_manifests():
        experiment = manifest.experiment
        if not experiment.attacks or (only is not None and manifest.id not in only):
            continue
        # The threshold on confidence that we add to compare a detector with is no setting that the user tried.
        defenses = [defense for defense in experiment.defenses if baselines.detector_of(defense) is None]
        for model_index, threat, defense in product(range(len(manifest.models)), experiment.threats, defenses):
            tried[_search_space(manifest, model_index, threat, defense)].add(defense.label)
    return tried


def tried_elsewhere(store: Store, ids: Collection[str]) -> OthersTried:
    """The settings that only other experiments than `ids` have tried, numbered so that their names stay private."""
    everywhere = values_tried(store)
    values = {}
    for space, names in values_tried(store, only=ids).items():
        values[space] = [f"another setting {number}" for number in range(len(everywhere[space] - names))]
    return OthersTried(values=values)


def _search_space(manifest: Manifest, model_index: int, threat: ThreatSpec, defense: Named) -> str:
    """A key that all the parameter settings of one kind of defence share, on the same model, images and threat.

    The settings that were tried under one key count as multiple comparisons, which p-values are corrected for.
    """
    facts = manifest.models[model_index]
    split = manifest.experiment.split
    kinds = []
    # A chain, `A+B`, has several parts. Each counts by its name without its parameters.
    for source in defense.parts or [defense.source]:
        name, _parameters = registry.split(source)
        kinds.append(name.rpartition("/")[2])  # a file is the same in any folder
    # Validation sets of different sizes begin with the same images, so they go by the dataset's name, not a hash.
    images = facts.data if split == "test" else manifest.experiment.models[model_index].dataset
    # The hash of the tensors alone survives an edit of the model's code. `weights`, which doesn't, is the fallback.
    return key_of(facts.tensors or facts.weights, split, images, threat.norm, threat.radius, kinds)


def _before_failures(plans: Sequence[Plans]) -> list[Plans] | None:
    """Each seed's plans, with each defence that now fails to start put back as it last ran. None if there is none.

    A plan is one model's stored list of attacks for each defence, and `last_results` has the earlier entries of those
    that now fail. A report on the whole folder reads these too, so that a failed rerun doesn't hide their results.
    """
    if not any(plan and plan.last_results for seed_plans in plans for plan in seed_plans):
        return None
    return [[plan.before_failures() if plan else None for plan in seed_plans] for seed_plans in plans]


def _read_command(
    store: Store,
    command: Command,
    plans: Sequence[Plans],
    tried: ValuesTried,
    with_examples: bool,
    max_n: int | None,
    baseline: str | None,
) -> list[Result]:
    """Reads the results of every seed and model of one `run` command, on at most the first `max_n` images.

    They have no verdicts yet, but all that those need: the hashes by which results are grouped, and the defence's other
    parameter settings that were `tried`, which p-values are corrected for. `plans` has, for each seed and model, the
    list of attacks that says where their results lie. A `baseline` takes the place of the command's own.
    """
    results = []
    for manifest, seed_plans in zip(command, plans, strict=True):
        for model_index, plan in enumerate(seed_plans):
            for planned, result in _read_model(store, manifest, model_index, plan, with_examples, max_n, baseline):
                defense = manifest.experiment.defenses[planned.defense]
                search_space = _search_space(manifest, model_index, planned.threat, defense)
                result.comparison.values_tried = frozenset(tried.get(search_space, ()))
                results.append(result)
    _complete_keys(results)  # a seed that never ran takes the hashes that it lacks from the others
    for result in results:
        result.names.conditions = _conditions_of(result)  # texts that tell apart sections with the same heading
    return results


def _read_model(
    store: Store,
    manifest: Manifest,
    model_index: int,
    plan: ModelPlan | None,
    with_examples: bool,
    max_n: int | None,
    baseline: str | None,
) -> list[Pair]:
    """Reads each of a model's rows on its own images, or on the first `max_n` if those are fewer.

    Rows differ in them only under `--margin`. The others then follow on the same images, for each to be compared with.
    """
    plan = plan or ModelPlan.blank(manifest.experiment)
    n = manifest.models[model_index].n
    lengths = [min(row.settled_at or n, max_n or n) for row in plan.rows]
    pairs_by_length = {
        length: reading.of_model(store, manifest, model_index, plan, with_examples, (0, length), baseline)
        for length in dict.fromkeys(lengths)
    }
    own = [pairs_by_length[length][index] for index, length in enumerate(lengths)]
    context = []
    for length, pairs in pairs_by_length.items():
        context += [pair for pair, own_length in zip(pairs, lengths, strict=True) if own_length != length]
    for _, result in context:
        result.is_context = True
    return own + context


def _complete_keys(results: list[Result]) -> None:
    """Fills in the hashes that some seeds' keys lack from the command's other seeds, so that tables pool them all.

    The hashes of the model's outputs (`behaviour`) and of the defended model are known only once those have run. A seed
    that has failed, or has yet to start, lacks them, and would otherwise get a row of its own.
    """

    def before_running(key: RowKey) -> RowKey:
        """A result's key without its seed, and without the hashes that exist only once its model has run.

        All the seeds of a defence share it, even those that never ran, so it finds the seeds to copy those hashes from.
        """
        return key.without_seed._replace(behaviour="", defended_model="")

    keys = [result.key for result in results]
    behaviours = {key.model: key.behaviour for key in keys if key.behaviour}
    defended_models = {before_running(key): key.defended_model for key in keys if key.defended_model}
    for result in results:
        result.key = result.key._replace(
            behaviour=behaviours.get(result.key.model, ""),
            defended_model=defended_models.get(before_running(result.key), ""),
        )


def _conditions_of(result: Result) -> dict[str, str]:
    """A short text for each thing besides eps and n that two results must share to be compared, such as their data.

    Tables put the results that can be compared under one heading. Where two headings would read the same, the texts in
    which they differ are added. Hashes are cut short to fit there.
    """
    key = result.key
    return {
        "data": key.data[:6],
        "model": key_of(key.model, key.behaviour)[:6],  # a hash of its weights and of its outputs on a few images
        "attacks": result.setup.attacks,
        "attack code": key.attacks[:6],  # a hash, which differs if an attack of the same name was edited
        "precision": key.precision,
    }


def _latest_versions(results: list[Result]) -> list[Result]:
    """Drops each result whose defence was later run again under the same name and seed, so that tables show it once.

    A result with no predictions hides none that has some. If it failed it stands beside the earlier one, and if it
    never began it is dropped.
    """
    shown: dict[tuple[RowKey, bool], Result] = {}  # by the slot, and by whether it has predictions
    measured_slots = set()
    for result in results:
        # A slot is a result's place in a table: its key, with the defence's name and number of training images in the
        # two fields that held its hashes. So an edited defence takes the slot over, but one fitted on more or fewer
        # images doesn't.
        slot = result.key._replace(defense=result.setup.defense, defended_model=str(result.setup.train_n))
        # `behaviour` is a hash of the model's outputs, which a result lacks if its model never ran.
        slot_without_outputs = slot._replace(behaviour="")
        has_predictions = bool(result.accuracy.predictions)
        # An earlier result with no predictions always gives way, whether or not its model had run.
        shown.pop((slot, False), None)
        shown.pop((slot_without_outputs, False), None)
        if has_predictions:
            measured_slots.add(slot_without_outputs)
        elif result.pending and slot_without_outputs in measured_slots:
            continue
        shown[slot, has_predictions] = result
    # One defence under two names in different commands is shown once.
    by_key = {result.key: result for result in shown.values()}
    return list(by_key.values())


def _give_latest_names(results: list[Result], commands: Sequence[Command]) -> None:
    """Renames results from different `run` commands in place, so that they read as one table.

    Results with the same model, images, threat and attacks all take the names that the latest of them used for those. A
    display label that any command gave to a model or defence serves in all.
    """
    experiments = [first_seed.experiment for first_seed, *_ in commands]
    defenses = [defense for experiment in experiments for defense in experiment.defenses]
    models = [spec for experiment in experiments for spec in experiment.models]
    defense_labels = {defense.label: defense.title for defense in defenses if defense.title}
    model_labels = {(spec.dataset, spec.label): spec.title for spec in models if spec.title}
    # Results come oldest first, so each group's last one stands.
    latest_of_group = {result.key.group: result for result in results}
    for result in results:
        latest = latest_of_group[result.key.group]
        setup = result.setup
        setup.dataset = latest.setup.dataset
        setup.model = latest.setup.model
        setup.eps = latest.setup.eps
        setup.attacks = latest.setup.attacks
        setup.from_zoo = latest.setup.from_zoo  # whether published figures apply, which go by the model's name
        result.names.conditions = latest.names.conditions  # texts that tell equal headings apart, such as a data hash
        result.names.defense = defense_labels.get(setup.defense, setup.defense)
        result.names.model = model_labels.get((setup.dataset, setup.model), setup.model)
