"""Makes a bundle's tables, plots and page again from its results, and compares them with the packed ones."""

import re

from bench.export import packed_report
from bench.export.bundle import Bundle
from bench.export.verification.outcome import Verification
from bench.store.store import Store

_EMBEDDED_PICTURE = re.compile(rb"data:image/png;base64,[A-Za-z0-9+/=]*")
_CURE = "Don't rely on them: `report --format html` makes them again from the results."


def check(store: Store, bundle: Bundle, outcome: Verification) -> None:
    """Notes each file of the packed report that the results don't give.

    Other versions of the libraries may give other bytes. A file that differs then is unchecked, and no problem.
    """
    index = bundle.index
    ours = packed_report.versions()
    changed = [name for name in ours if index.drawn_with.get(name) != ours[name]]
    if not index.reported:
        outcome.limits.append(f"The files in report/, which an earlier release made. {_CURE}")
        return
    unchecked = []
    for name, content in packed_report.render(store, index).items():
        file = store.root / "report" / name
        packed = file.read_bytes() if file.is_file() else b""
        is_picture = name.endswith((".png", ".pdf"))
        has_same_text = is_picture or _EMBEDDED_PICTURE.sub(b"", packed) == _EMBEDDED_PICTURE.sub(b"", content)
        if packed == content:
            outcome.checked["files in report/, which were made again from the results"] += 1
        elif set(changed) & set(packed_report.TEXT_VERSIONS) or (changed and has_same_text):
            unchecked.append(name if is_picture or not has_same_text else f"the pictures in {name}")
        else:
            outcome.problems.append(f"{file} isn't what the results give")
    if unchecked:
        theirs = ", ".join(f"{name} {index.drawn_with.get(name)}" for name in changed)
        outcome.skipped.append(f"In report/, as the author had {theirs}: {', '.join(unchecked)}. {_CURE}")
