"""Times the same work in the working tree and in an earlier commit, in turns, so that the machine's speed cancels."""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

WORKING_TREE = Path(__file__).resolve().parent.parent
DRIVER = Path(__file__).with_name("timing_driver.py")
# Work has regressed if it takes over this many times as long as in the reference commit. It is well below 2 because an
# attack is timed as part of a whole run, so one that is slowed twofold gives a ratio of about 1.7.
MAX_TIME_RATIO = 1.4

Stopwatch = Callable[[], float]
"""Does some work, and returns the seconds that it took."""


class MissingCommitError(Exception):
    """The reference commit can't be read, so there is nothing to hold times to."""


def export_commit(commit: str, folder: Path, repository: Path = WORKING_TREE) -> None:
    """Writes the files of a repository's `commit` to `folder`, so that its code can be timed beside today's.

    Raises `MissingCommitError` if git can't give them.
    """
    command = ["git", "-C", str(repository), "archive", "--end-of-options", commit]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.stderr.decode().strip() if isinstance(error, subprocess.CalledProcessError) else error
        raise MissingCommitError(
            f"No time was checked, as git can't give the reference commit {commit} ({reason}). Use a clone with its "
            "whole history (git fetch --unshallow), or name another commit with --reference."
        ) from None
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        # The filter keeps the files inside `folder`. Python before 3.11.4 has none.
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)


class TimingProcess:
    """A long-lived process of timing_driver.py, which times work on one source tree's code.

    Args:
        tree: The folder that holds the packages to time.
        workload_file: The model and the images, as `timing_driver.Workload` reads them.
        device: Where the model runs.
    """

    def __init__(self, tree: Path, workload_file: Path, device: str) -> None:
        """Starts a process that imports this project from the folder `tree`, and times work in it on request.

        Two commits can't be imported into one process, so each gets its own. It runs the script `DRIVER`, which answers
        requests from stdin. `workload_file` holds the model and images.
        """
        self.tree = tree
        self._process = subprocess.Popen(
            # -P keeps the driver's own folder off the import path.
            [sys.executable, "-P", str(DRIVER), str(tree), str(workload_file), device],
            # One thread, as the driver's clock follows only the thread that reads it.
            env=os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def seconds(self, work: str, **arguments: object) -> float:
        """Has the child process time some work on its own commit's code, and returns the seconds.

        `work` names a method of `timing_driver.Workload`, which is called with `arguments`.
        """
        print(json.dumps({"work": work, "arguments": arguments}), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"The process that times {self.tree} has ended.")
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(f"In {self.tree}:\n{reply['error']}")
        return reply["seconds"]

    def close(self) -> None:
        """Kills the timing process, even in the middle of its work, so that it doesn't outlive the tests."""
        self._process.kill()
        self._process.communicate()  # waits for its end, and closes its pipes


def time_ratios(
    current: Stopwatch, reference: Stopwatch, min_turns: int = 2, max_turns: int = 7, clear_pass: float = 1.2
) -> list[float]:
    """The current code's time over an earlier commit's, for each of several turns. A high median shows a slowdown.

    A turn times both back to back, so a change in the machine's speed falls on both alike. A disturbance passes and a
    regression stays, so a doubtful median gets more turns.

    Args:
        current: Times the work in the working tree.
        reference: Times the same work in the earlier commit.
        min_turns: How many turns are always taken.
        max_turns: How many turns are taken at most.
        clear_pass: The turns end once the median ratio is no higher than this, which is clearly no slowdown.
    """
    ratios = []
    for turn in range(max_turns):
        # The order alternates, so that drift favours neither.
        if turn % 2 == 0:
            reference_seconds = reference()
            current_seconds = current()
        else:
            current_seconds = current()
            reference_seconds = reference()
        ratios.append(current_seconds / reference_seconds)
        if len(ratios) >= min_turns and statistics.median(ratios) <= clear_pass:
            break
    return ratios
