"""Finds and writes our runs in one MLflow experiment: one flat run for each result."""

import math
import time
from typing import Any

from bench.export.mlflow import charts, fields, looks
from reports.constants import AUDIT
from reports.result import Result

MlflowRun = Any
"""An `mlflow.entities.Run`. MLflow is imported only once it is needed, as that takes seconds."""
RunIndex = dict[str, MlflowRun]
"""Runs by each of their tags `key` and `row`."""

_COLOUR_TAG = "mlflow.runColor"
_NAME_TAG = "mlflow.runName"
_GIVEN_LOOK_TAG = "given_look"
"""Holds the colour and the name that we last gave a run, by which to notice that a user has changed either."""


def search(client: Any, experiment_id: str, condition: str = "", page_size: int = 500) -> list[MlflowRun]:
    """Every run of an MLflow experiment that meets the filter `condition`, deleted or not."""
    from mlflow.entities import ViewType

    runs = []
    page_token = None
    while True:
        page = client.search_runs([experiment_id], condition, ViewType.ALL, page_size, page_token=page_token)
        runs += page
        page_token = page.token
        if not page_token:
            return runs


def find_all(client: Any, experiment_id: str) -> RunIndex:
    """Our runs in an MLflow experiment, deleted or not, so that a result which has a run doesn't get a second one.

    Ours are those with the tag `row`, a result's id: there may be any number of other people's runs too. A run is
    indexed by that and by its tag `key`, a hash that stays the same as more images finish, once it has been given one.
    """
    runs = search(client, experiment_id, "tags.`row` LIKE '%'")
    # The deleted ones come first, so that an active run with the same tag takes their place.
    runs.sort(key=lambda run: not is_deleted(run))
    return {run.data.tags[tag]: run for run in runs for tag in ("row", "key") if tag in run.data.tags}


def run_of(result: Result, index: RunIndex) -> MlflowRun | None:
    """The MLflow run that already stands for a result, to be updated and not duplicated. None if there is none yet.

    The first lookup is by the run's tag `key`, which stays the same as more images finish. The second, by the result's
    id in the tag `row`, finds runs that were logged without the tag `key`, as when logging was cut short.
    """
    return index.get(fields.run_key(result)) or index.get(result.id)


def is_deleted(run: MlflowRun | None) -> bool:
    """Whether there is such an MLflow run, and a user has deleted it. We then neither update it nor make it again."""
    return run is not None and run.info.lifecycle_stage == "deleted"


def is_finished(result: Result) -> bool:
    """Whether a result's MLflow run can be marked as ended: each attack or measurement has done all images, or failed.

    Only the adaptive attacks that we add to those in `--attacks` (`AUDIT`) may still be running.
    """
    # `pending` names the unfinished work, and `planned_n` is set if the result covers only the first images so far.
    return set(result.pending) <= {AUDIT} and not result.setup.planned_n


def log(client: Any, run: MlflowRun, result: Result, command_id: str) -> None:
    """Brings an MLflow run's parameters, metrics, tags and status up to date with one defence's result.

    `command_id` is the id of the `run` command that produced the result. Users know such a command as an experiment,
    so it becomes the tag `experiment`.
    """
    from mlflow.entities import Param, RunTag

    run_id = run.info.run_id
    # MLflow refuses some characters in names, and limits a parameter's length.
    params = {fields.safe_name(name): str(value)[:500] for name, value in fields.params(result).items()}
    tags = {fields.safe_name(name): value for name, value in fields.tags(result).items()}
    tags["experiment"] = command_id
    # Tags that no longer apply are removed: warnings (flag.), failures, and our adaptive attacks' findings (audit).
    for tag in run.data.tags.keys() - tags.keys():
        # The tag `so_far` marks metrics on only the first images. It stays on a failed result, as its metrics do.
        if tag.startswith(("flag.", "failed.", "audit", "untimed")) or (tag == "so_far" and not result.failed):
            client.delete_tag(run_id, tag)
    client.log_batch(
        run_id,
        _changed_metrics(run, result),
        # Only new parameters are sent: MLflow would refuse the whole batch if one had changed.
        [Param(name, value) for name, value in params.items() if name not in run.data.params],
        [RunTag(name, value) for name, value in tags.items()],
        synchronous=True,  # even with MLFLOW_ENABLE_ASYNC_LOGGING, so that a failure is seen
    )
    if is_finished(result):  # all work but our own adaptive attacks has done all images, or failed
        end_time = run.info.start_time + int(1000 * result.cost.seconds_in_all)  # which makes the run's Duration
        client.set_terminated(run_id, "FAILED" if result.failed else "FINISHED", end_time)
    else:
        client.update_run(run_id, "RUNNING")


def _changed_metrics(run: MlflowRun, result: Result) -> list[Any]:
    """The `Metric`s of a result that its MLflow run lacks, or holds with another value.

    Only these are sent, as MLflow keeps every value that it is given, and would draw the repeats.
    """
    from mlflow.entities import Metric

    now = int(1000 * time.time())
    logged = run.data.metrics
    metrics = {fields.safe_name(name): value for name, value in fields.metrics(result).items()}
    changed = {name: value for name, value in metrics.items() if logged.get(name) != value}
    if result.cost.untimed:  # MLflow can't delete a metric, so an earlier time is replaced by NaN
        withdrawn = [name for name in logged.keys() - metrics.keys() if name.startswith("cost/")]
        changed |= {name: math.nan for name in withdrawn if not math.isnan(logged[name])}
    points = [Metric(name, value, now, 0) for name, value in changed.items()]  # at step 0
    # The curve of accuracy against eps waits until no attack is `pending` and no image is left (`planned_n` is then
    # None), as MLflow would draw every version of it.
    if not result.pending and not result.setup.planned_n:
        for name, values in fields.series(result).items():
            if name not in logged or "figures/curve_area" in changed:  # the area under it shows a change
                points += [Metric(name, value, now, step) for step, value in enumerate(values)]
    return points


def arrange(client: Any, experiment_id: str, max_name: int = 250) -> None:
    """Makes our runs in an MLflow experiment easy to compare: sets their names and colours, and a saved view of charts.

    All are done together, as a name shows only what differs between runs. Names are cut to `max_name` characters.
    """
    # `find_all` may list a run twice, once for each hash by which it can be looked up, so repeats are dropped.
    distinct = {run.info.run_id: run for run in find_all(client, experiment_id).values()}
    runs = sorted(distinct.values(), key=lambda run: (run.info.start_time, run.info.run_id))
    # Deleted runs keep their turn, so that deleting one changes no other's name or colour.
    chosen = looks.choose([run.data.tags | run.data.params for run in runs])
    for run, look in zip(runs, chosen, strict=True):
        if not is_deleted(run):
            _set_look(client, run, look._replace(name=look.name[:max_name]))
    active = [run for run in runs if not is_deleted(run)]
    metrics = {name for run in active for name in run.data.metrics}
    charts.save_view(client, experiment_id, len(active), metrics)


def _set_look(client: Any, run: MlflowRun, look: looks.Look) -> None:
    """Gives an MLflow run its name and colour in the UI. Either stays as it is if a user has changed it by hand.

    To notice that, a tag of the run remembers what we last set.
    """
    from mlflow.entities import RunTag

    given_colour, _, given_name = run.data.tags.get(_GIVEN_LOOK_TAG, "").partition(" ")
    if (given_colour, given_name) == (look.colour, look.name):
        return
    tags = [RunTag(_GIVEN_LOOK_TAG, f"{look.colour} {look.name}")]
    if given_colour in ("", run.data.tags.get(_COLOUR_TAG)):  # we never set it, or it is still as we set it
        tags.append(RunTag(_COLOUR_TAG, look.colour))
    if given_name in ("", run.info.run_name):
        tags.append(RunTag(_NAME_TAG, look.name))
    client.log_batch(run.info.run_id, tags=tags, synchronous=True)
