from bench.measuring.accuracy import reading
from bench.measuring.kind import Kind, Planning, Stored, Task
from bench.store.cell_folder import Block, Examples


class Accuracy(Kind):
    """A cell for the clean images, and one for each stage of each attack. The audit adds its own as results come in."""

    name = "accuracy"

    def add_cells(self, planning: Planning) -> None:
        from bench.measuring.accuracy import cells

        cells.add_to(planning)

    def prepare(self, planning: Planning) -> None:
        from bench.measuring.accuracy import forecast

        forecast.add_to(planning)

    def run(self, task: Task) -> tuple[Block, Examples | None]:
        from bench.measuring.accuracy import attacking

        return attacking.run(task)

    def read(self, stored: Stored) -> None:
        reading.add_to(stored)
