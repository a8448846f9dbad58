"""Results folders as each released format wrote them. An archive is never changed."""

import zipfile
from pathlib import Path

FOLDER = Path(__file__).parent
FORMATS = sorted(archive.stem for archive in FOLDER.glob("format-*.zip"))


def unpack(name, folder="."):
    """Gives the folder `results/`, and `samples.csv` and `table.json` as that release reported them."""
    with zipfile.ZipFile(FOLDER / f"{name}.zip") as archive:
        archive.extractall(folder)
