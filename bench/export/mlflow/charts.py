"""The charts that our link to MLflow opens on. MLflow's own are three across, which cuts each title to "accuracy…"."""

import json
import time
from typing import Any

VIEW = "defense-bench"
"""The name of our shared view."""
VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
"""The experiment's tag that holds it."""
_BAR_METRICS = ("accuracy/worst", "cost/overhead", "accuracy/clean", "change/points")
_TABLE_COLUMNS = (
    "metrics.`accuracy/worst`",
    "tags.`verdict`",
    "params.`eps`",
    "params.`attacks`",
    "metrics.`cost/overhead`",
    "tags.`flags`",
)


def save_view(client: Any, experiment_id: str, run_count: int, metrics: set[str]) -> None:
    """Puts our charts among an MLflow experiment's saved views, unless a user has saved changes to that view.

    They are made for `run_count` runs, which together have the named `metrics`.
    """
    saved = json.loads(client.get_experiment(experiment_id).tags.get(VIEW_TAG, "{}"))
    is_edited = saved.get("updatedAt") != saved.get("createdAt")
    state = _view_state(run_count, metrics)
    if is_edited or saved.get("state") == state:
        return
    now = int(1000 * time.time())
    view = {"name": VIEW, "createdAt": now, "updatedAt": now, "state": state}
    client.set_experiment_tag(experiment_id, VIEW_TAG, json.dumps(view))


def _view_state(run_count: int, metrics: set[str]) -> str:
    """The JSON of the charts and columns that our link opens in MLflow's UI.

    It plots worst-case accuracy against the defence's slowdown and accuracy against eps, where those are among the
    `metrics`. Its bar charts are sized for `run_count` runs.
    """
    charts: list[dict[str, object]] = []
    sections: list[dict[str, object]] = []
    if "cost/overhead" in metrics:
        x_axis = {"key": "cost/overhead", "type": "METRIC"}
        y_axis = {"key": "accuracy/worst", "type": "METRIC"}
        charts.append(
            {"uuid": "points", "type": "SCATTER", "metricSectionId": "tradeoff", "xaxis": x_axis, "yaxis": y_axis}
        )
        sections.append({"uuid": "tradeoff", "name": "Worst case against cost", "columns": 1, "cardHeight": 420})
    # By default, MLflow draws a series against its positions, on an axis called "Step".
    against_eps = {"xAxisKey": "metric", "selectedXAxisMetricKey": "curve/eps", "lineSmoothness": 0}
    if "curve/accuracy" in metrics:
        curve = {"uuid": "curve", "type": "LINE", "metricSectionId": "curves", "metricKey": "curve/accuracy"}
        charts.append({**curve, **against_eps})
        sections.append({"uuid": "curves", "name": "Accuracy against eps", "columns": 1, "cardHeight": 420})
    charts += [{"uuid": key, "type": "BAR", "metricSectionId": "bars", "metricKey": key} for key in _BAR_METRICS]
    sections.append({"uuid": "bars", "name": "Each run", "columns": 2, "cardHeight": _bar_chart_height(run_count)})
    chart_settings = {"runsCountToCompare": max(run_count, 10), "deleted": False}  # MLflow would draw only ten runs
    return json.dumps(
        {
            "orderByKey": "attributes.start_time",
            "orderByAsc": True,
            "selectedColumns": _TABLE_COLUMNS,
            "runsHiddenMode": "SHOW_ALL",
            # This and `isReordered` mark the order as chosen by hand, so that MLflow keeps it.
            "isAccordionReordered": True,
            "globalLineChartConfig": against_eps,
            "compareRunCharts": [chart | chart_settings for chart in charts],
            "compareRunSections": [section | {"display": True, "isReordered": True} for section in sections],
        }
    )


def _bar_chart_height(run_count: int, per_run: int = 26, frame: int = 190, least: int = 360, most: int = 3000) -> int:
    """The height in pixels at which an MLflow bar chart can show every run's name, kept from `least` to `most`.

    `frame` is the room for its title and axis.
    """
    return min(max(least, per_run * run_count + frame), most)
