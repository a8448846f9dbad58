"""Earlier releases counted an image as wrong where a log-probability was -inf. A probe's few images may not show it."""

from bench.experiment.identity.keys import key_of
from bench.reuse import changes
from bench.store.cache import Cache
from bench.store.cell_folder import Block
from bench.store.notes import Token
from bench.store.plan import Cell


def spoilt_results_of(cache: Cache, classifier: str) -> bool:
    """For a classifier that ends in a logarithm. The answer is noted, as the plans that give it get replaced."""

    def blocks(cells: list[Cell]) -> list[Block]:
        folders = [cache.store.cell(cell.key) for cell in cells]
        return [block for folder in folders for span in folder.spans() if (block := folder.read_if_whole(*span))]

    def look() -> Token:
        rows = changes.rows_by_classifier(cache.store).get(classifier, [])
        spoilt = any((block.predictions < 0).any() for row in rows for block in blocks(row.all_cells()))
        return Token(value="spoilt" if spoilt else "")

    return bool(cache.recall(f"notes/{key_of('underflow', classifier)}", Token, look).value)
