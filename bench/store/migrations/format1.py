"""From format 1 to 3. Its JSON has no checksum, and its plans don't say what their attacks declared."""

from typing import Any

from pydantic import BaseModel

from reports.analysis.undeclared import APPROACHES, MIN_CLASSES


def upgrade(kind: type[BaseModel], fields: dict[str, Any]) -> dict[str, Any]:
    if not fields or not fields.keys() <= kind.model_fields.keys():
        raise ValueError("changed after it was written")
    try:
        if kind.__name__ == "Manifest":
            fields["format"], fields["experiment"]["audit"] = 1, "off"
        for row in fields["rows"] if kind.__name__ == "ModelPlan" else []:
            row["fits_in_place"] = True  # unknown, and fitting again does no harm
            for cell in (cell for stages in row["columns"].values() for cell in stages):
                cell |= {"approach": APPROACHES.get(cell["stage"]), "min_classes": MIN_CLASSES.get(cell["stage"], 2)}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("changed after it was written") from error
    return fields
