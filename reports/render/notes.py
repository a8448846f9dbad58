"""The notes under a table. Each public function takes analysed results, skipped ones included."""

from collections.abc import Iterator, Sequence

from reports.analysis import flags, leaderboard, pooling, published
from reports.analysis.pooling import PooledResult
from reports.constants import AUDIT, BASELINE, BLOCK, STORED
from reports.render import answers, tables
from reports.render.columns import RAND_AUTOATTACK, attack_column_names
from reports.render.shown_columns import ShownColumns
from reports.result import Result

_ATTACKS_WITHOUT_COLUMNS = {AUDIT: "our adaptive attacks (the audit)", STORED: "attacks that earlier runs stored"}


def all_notes(results: list[Result], columns: Sequence[str] | None = None) -> list[str]:
    """Every footnote for a table of these results: on the method, then on the warning flags, then on what failed.

    Given the names of the table's `columns`, it leaves out the notes that concern only other columns.
    """
    return [*on_method(results, columns), *on_flags(results).values(), *on_failures(results, columns)]


def essential(results: list[Result], columns: Sequence[str]) -> list[str]:
    """The notes without which the terminal's one table, of these `columns`, could mislead.

    They leave out how the figures were tested, and all that the answers say.
    """
    shown = ShownColumns(results, columns)
    rows = pooling.table_rows(results)
    notes = [
        *_on_worst_case(results, shown),
        *_on_added_attacks(rows, columns),
        *_on_skipped_defenses(results),
        *_on_images(pooling.in_table_order(results)),
        *_on_published_figures(results, shown),
        *_on_seeds(rows),
        *_on_missing_baselines(rows),
        *_on_draws(rows, shown),
        *_on_refusals(rows, shown),
        *_on_tries(rows),
        *_on_poisoning(rows),
        *_on_further_figures(rows, shown),
        *_on_hardware(rows),
        *_on_batch_sizes(rows, with_intervals=False),
        *_on_untimed_rows(rows),
        *_on_warnings_of_baselines(results),
        *on_failures(results),
    ]
    return list(dict.fromkeys(notes))


def on_method(results: list[Result], columns: Sequence[str] | None = None) -> list[str]:
    """The footnotes that say how the figures in a table's `columns` were measured and compared, once each."""
    shown = ShownColumns(results, columns)
    rows = pooling.table_rows(results)
    notes = [
        *_on_skipped_defenses(results),
        *_on_images(pooling.in_table_order(results)),
        *_on_published_figures(results, shown),
        *_on_attacks_without_columns(results, shown),
        *_on_seeds(rows),
    ]
    if shown.comparisons:
        notes += [*_on_missing_baselines(rows), *_on_comparisons(rows, shown)]
    if shown.verdicts:
        notes += _on_verdict_words(rows)
    notes += _on_draws(rows, shown)
    if shown.accuracies or shown.any_of("refused"):
        notes += _on_refusals(rows, shown)
    if shown.comparisons:
        notes += _on_controls(rows)
    if shown.accuracies or shown.comparisons:
        notes += _on_tries(rows)
    if shown.any_of("poisoned"):
        notes += _on_poisoning(rows)
    notes += _on_further_figures(rows, shown)
    if shown.times:
        notes += [*_on_hardware(rows), *_on_batch_sizes(rows, with_intervals=True), *_on_untimed_rows(rows)]
    return list(dict.fromkeys(notes))


def on_flags(results: list[Result]) -> dict[str, str]:
    """The footnote that explains each warning flag, such as "no-gradients", that a table shows, by the flag's name."""
    shown = pooling.in_table_order(results)
    raised = {flag for result in shown for flag in result.flags}
    notes = {flag: f"{flag}: {text}" for flag, text in flags.EXPLANATIONS.items() if flag in raised}
    # The note on equal top logits also says how many images of each result have them.
    if tied := [result for result in shown if "tied-logits" in result.flags]:
        counts = [f"{_model_and_defense(result)}, {result.accuracy.ties} of {result.setup.n}" for result in tied]
        notes["tied-logits"] += f" Ties: {'; '.join(dict.fromkeys(counts))}."
    return notes


def on_failures(results: list[Result], columns: Sequence[str] | None = None) -> list[str]:
    """The footnotes on the gaps in a table's `columns`: work that failed, broke the threat model, or is unfinished."""
    shown = ShownColumns(results, columns)
    listed = pooling.in_table_order(results)
    notes = []
    for result in listed:
        place = _model_and_defense(result)
        failed = [work for work in result.failed if shown.depends_on(work, result)]
        # Attacks that failed with the same message share one note.
        for cause, names in pooling.grouped(failed, result.failed.get).items():
            notes.append(f"Failed: {place} / {', '.join(names)}: {cause}")
        for attack, count in result.accuracy.ignored.items():
            if not shown.depends_on(attack, result):
                continue
            # `ignored` counts an attack's examples outside the threat model. It is in `invalid` if it made no others.
            how_many = f"all its {count:,}" if attack in result.accuracy.invalid else f"{count:,} of its"
            notes.append(f"Invalid: {place} / {attack}: {how_many} examples lie outside [0, 1] or the eps ball.")
    # Our adaptive attacks (`AUDIT`) have no column, so they leave no cell of the table empty.
    if any(work != AUDIT and shown.depends_on(work, result) for result in listed for work in result.pending):
        notes.append("Some cells are unfinished and so empty. The same command resumes them.")
        if any(result.setup.n > BLOCK for result in listed):  # images are finished in blocks of this many
            notes.append("`report --so-far` shows the images that every row has finished.")
    return list(dict.fromkeys(notes))


def _on_skipped_defenses(results: list[Result]) -> Iterator[str]:
    """A footnote for each defence that a table leaves out because it doesn't apply to a model, with the reason."""
    for result in results:
        if result.skipped:
            yield f"Left out, {_model_and_defense(result)}: {result.skipped}."


def _on_images(results: list[Result]) -> Iterator[str]:
    """Footnotes that warn where a table rests on other images than a reader would assume.

    Those are only the first images of an unfinished run, the validation split, or a limited number of training images.
    """
    setups = [result.setup for result in results]
    for setup in setups:
        if setup.planned_n:
            yield f"So far: the first {setup.n:,} of {setup.planned_n:,} images."
    if any(setup.split == "val" for setup in setups):
        yield (
            "Validation split: training images that no defence was fitted on. The model itself may have been trained "
            "on them, so use these figures to choose parameters, and report those of the test split."
        )
    for setup in setups:
        if setup.train_n:
            yield f"Defences were fitted on {setup.train_n:,} training images."


def _on_published_figures(results: list[Result], shown: ShownColumns) -> Iterator[str]:
    """Footnotes on the figures that a paper or the leaderboard gives for a table's rows."""
    if any(result.accuracy.published and shown.any_of(*result.accuracy.published) for result in results):
        yield f"Figures in parentheses are published, not measured here: {published.SOURCE}."
    for result in results:
        entry = result.accuracy.leaderboard
        # Among chosen columns, the leaderboard's figures matter only where they warn that ours may be too high.
        if entry and (shown.columns is None or (entry.unreliable and shown.any_of("autoattack", "worst"))):
            model = f"{result.names.model} on {result.setup.dataset}"
            yield f"{leaderboard.SOURCE} gives {model}, undefended, {leaderboard.describe(entry)}."


def _on_worst_case(results: list[Result], shown: ShownColumns) -> Iterator[str]:
    """The footnote that says what the worst case is, and which attacks it counts that have no column."""
    if shown.any_of("worst"):
        counted = _counted_without_columns(results)
        further = f", including {' and '.join(counted)}" if counted else ""
        yield f"Worst case: the share of images that stay correct under every attack{further}."


def _on_added_attacks(rows: list[PooledResult], columns: Sequence[str]) -> Iterator[str]:
    """The footnote on the gaps in the `columns` of attacks that only some rows face."""
    attacks = attack_column_names([row.first for row in rows]).intersection(columns) - {RAND_AUTOATTACK}
    if any(attacks - set(row.first.attempted_columns) for row in rows):
        yield "An attack's cell is empty where that row didn't face it. Some are added only where they are needed."


def _on_attacks_without_columns(results: list[Result], shown: ShownColumns) -> Iterator[str]:
    """Footnotes for a worst case that also counts our adaptive attacks (the audit) or other runs' attacks."""
    if shown.any_of("worst"):
        for source in _counted_without_columns(results):
            yield f"The worst case also counts {source}, so it can be lower than the accuracy under any one attack."


def _counted_without_columns(results: list[Result]) -> list[str]:
    """The words for each kind of attack that some result's worst case counts, but that has no column."""
    counted = {name for result in results for name in result.accuracy.counts}
    return [words for name, words in _ATTACKS_WITHOUT_COLUMNS.items() if name in counted]


def _on_warnings_of_baselines(results: list[Result]) -> Iterator[str]:
    """A footnote for each warning of a baseline, which has no answer to give it in. It names the rows that share it."""
    sections = tables.sections_of(results)
    for heading, rows in sections.items():
        baseline = pooling.baseline_among(rows)
        if baseline is None or len(rows) == 1:
            continue
        place = f" of {heading}" if len(sections) > 1 else ""
        for name, text in flags.warnings(baseline.flags).items():
            names = [row.name for row in rows if name in flags.warnings(row.flags)]
            subject = "every row" if len(names) == len(rows) else ", ".join(names)
            yield f"Warning for {subject}{place} ({name}): {text}"


def _on_missing_baselines(rows: list[PooledResult]) -> Iterator[str]:
    """A footnote for the rows that have nothing to be compared with."""
    for group in pooling.grouped(rows, lambda row: row.first.key.group).values():
        if pooling.baseline_among(group) is None:
            baseline = group[0].first.comparison.baseline
            yield f"Rows with no verdict lack a {baseline} that ran on the same images and attacks."


def _on_seeds(rows: list[PooledResult]) -> Iterator[str]:
    """Footnotes that say which seeds a table's figures are the mean of, row by row if the rows differ in them."""

    def list_seeds(row: PooledResult) -> str:
        """The seeds of a table's row as text, such as "0, 1, 2", both to print and to group the rows by."""
        return ", ".join(map(str, sorted(result.setup.seed for result in row.seeds)))

    rows_by_seeds = pooling.grouped(rows, list_seeds)
    if len(rows_by_seeds) > 1:
        for seeds, members in rows_by_seeds.items():
            names = dict.fromkeys(row.name for row in members)
            yield f"Seeds {seeds}: {', '.join(names)}."
        yield "Figures are the mean ± sd over a row's seeds. A comparison uses the seeds that both rows have."
    elif rows and len(rows[0].seeds) > 1:
        yield f"Figures are the mean ± sd over seeds {list_seeds(rows[0])}."


def _on_comparisons(rows: list[PooledResult], shown: ShownColumns) -> Iterator[str]:
    """Footnotes that say which baseline and statistical test a table's changes and verdicts come from."""
    shows_test = shown.verdicts or shown.any_of("p")
    # A group's rows have the same model, images, threat and attacks, and so can be compared.
    for group in pooling.grouped(rows, lambda row: row.first.key.group).values():
        comparison = group[0].first.comparison
        baseline = pooling.baseline_among(group)
        tests = [row.test for row in group if row.test]
        if baseline and tests:
            pools_seeds = any(len(test.by_seed) > 1 for test in tests)
            kind = "exact sign-flip test over images, all seeds together" if pools_seeds else "exact McNemar test"
            if any(row.first.accuracy.is_expected for row in group):
                kind += " (for a random defence, McNemar's on the expected wins and losses)"
            margin = baseline.first.setup.margin
            if shown.any_of("change"):
                rival = "the undefended model" if baseline.name == BASELINE else baseline.name
                note = f"Change: worst case minus that of {rival}, in points."
            else:
                note = f"Each row is compared with {baseline.name}."
            if shows_test:
                title = "Verdict" if shown.verdicts else "p"
                note += f" {title}: {kind}, {'Bonferroni' if margin else 'Holm'}-corrected, at 5%."
            yield note
            if margin:
                yield (
                    f"Each defence stops at the first block that settles it, and is compared with {baseline.name} on "
                    f"those n images. Its p and its change's interval allow for up to {margin.looks} look(s)."
                )
            # The p-values are also corrected for parameter settings that other runs tried, which the table lacks.
            if shows_test and (unseen := comparison.test_count - (len(group) - 1)):
                yield f"The correction also counts {unseen} other value(s) of these defences, tried on the same split."


def _on_verdict_words(rows: list[PooledResult]) -> Iterator[str]:
    """Footnotes on those of a table's verdicts that don't explain themselves, such as "unverified" and "proven"."""
    if any(row.verdict == "unverified" for row in rows):
        yield "unverified: a gain that the audit could neither remove nor vouch for."
    if any(row.test and row.test.doubt and row.verdict == "no evidence" for row in rows):
        yield "A gain is no evidence, whatever its p, where always answering one class would do about as well."
    if any(row.verdict == "equivalent" for row in rows):
        yield "equivalent: under these attacks, the change is smaller than the margin either way."
    if any(row.verdict == "proven" for row in rows):
        yield "proven: its certified images alone beat those that the baseline keeps under attack."


def _on_draws(rows: list[PooledResult], shown: ShownColumns) -> Iterator[str]:
    """The footnotes for random defences: what their figures are, and which version of AutoAttack they faced."""
    caveat = " Each image's example is chosen on other draws, so the worst case can lie a little above a column."
    for row in rows:
        accuracy = row.first.accuracy
        if accuracy.is_expected and shown.accuracies:
            yield (
                f"A random defence's figures are the expected accuracy of one prediction, over {accuracy.draws} draws."
                + (caveat if shown.attacks and shown.any_of("worst") else "")
            )
        if accuracy.has_rand_autoattack and shown.any_of("autoattack", RAND_AUTOATTACK):
            yield "AutoAttack (rand): the library's version for random defences, APGD-CE and APGD-DLR with EOT."


def _on_refusals(rows: list[PooledResult], shown: ShownColumns) -> Iterator[str]:
    """A table's footnotes on how refusals count, where a defence may refuse an input."""
    if any(row.first.accuracy.refused is not None for row in rows):
        column = "Refused: the share of clean images that the defence declines to classify. "
        yield (column if shown.any_of("refused") else "") + (
            "A refused clean image counts as wrong. An attack succeeds only if a wrong answer is not refused."
        )
    # Each detector's threshold has a row of its own, named "confidence (like <the detector>)".
    control_rows = [row for row in rows if row.first.setup.defense.startswith("confidence (like")]
    # Such a threshold still refuses inputs whose top two logits are closer than any clean image's, so it can gain.
    if any(row.first.accuracy.refused == 0 for row in control_rows):
        yield "A confidence row that refuses no clean image still refuses inputs that the model is less sure of."


def _on_controls(rows: list[PooledResult]) -> Iterator[str]:
    """A footnote for each detector, on whether it beats a threshold on confidence that refuses as many clean images."""
    for row in rows:
        if outcome := answers.against_control(row):
            yield f"{_name_in_full(row)} {outcome}"


def _on_tries(rows: list[PooledResult]) -> Iterator[str]:
    """A footnote for `--tries N`: the attacker may send an image N times, so a random defence must be right in all."""
    for row in rows:
        tries = row.first.setup.tries
        if tries and "randomized" in row.flags:
            yield f"A random defence keeps an image, clean or attacked, only if none of {tries} answers is wrong."


def _on_poisoning(rows: list[PooledResult]) -> Iterator[str]:
    """A table's footnotes for `--poison`, where an attacker chooses part of each batch to harm its other images.

    They explain that column, and give the same images' accuracy in clean batches and beside noise, for comparison.
    """
    for row in rows:
        seeds = [result.further.poisoning for result in row.seeds if result.further.poisoning]
        if not seeds:
            continue
        yield "Poisoned: the accuracy on a batch's untouched images. It is no part of the worst case."
        batch_size = seeds[0].batch
        if not batch_size:  # this defence's images can't affect each other, so there is nothing to compare
            continue
        n = sum(seed.n for seed in seeds)
        beside_clean = 100 * sum(seed.clean for seed in seeds) / n
        beside_noise = 100 * sum(seed.noise for seed in seeds) / n
        yield (
            f"{row.first.names.model} / {row.name}, in batches of {batch_size}: those images score "
            f"{beside_clean:.1f} with no poison, and {beside_noise:.1f} beside noise."
        )
        if "stateful" in row.flags:
            yield "One batch is poisoned at a time. What poison does to a memory over many batches isn't measured."


def _on_further_figures(rows: list[PooledResult], shown: ShownColumns) -> Iterator[str]:
    """The footnotes that a table's extra measures, such as certified accuracy, bring along to explain themselves.

    A `note` is about the whole column. A `remark` is about one defence, and so gets its name.
    """
    for row in rows:
        for name, figure in row.first.further.figures.items():
            if not shown.depends_on(name, row.first):
                continue
            if figure.note:
                yield figure.note
            if figure.remark:
                yield f"{_name_in_full(row)}: {figure.remark}"


def _on_hardware(rows: list[PooledResult]) -> Iterator[str]:
    """A footnote for each machine that a table's times were measured on. If there are several, each names its rows."""
    rows_by_machine = pooling.grouped(rows, lambda row: row.first.cost.timing.hardware if row.first.cost.timing else "")
    rows_by_machine.pop("", None)  # the rows that weren't timed
    for hardware, members in rows_by_machine.items():
        names = dict.fromkeys(map(_name_in_full, members))
        yield f"Timed on {hardware}: {'; '.join(names)}." if len(rows_by_machine) > 1 else f"Timed on {hardware}."


def _on_batch_sizes(rows: list[PooledResult], with_intervals: bool) -> Iterator[str]:
    """The footnote on the batch sizes and the intervals of a table's times."""
    costs = [result.cost for row in rows for result in row.seeds]
    if sizes := pooling.timed_batch_sizes(rows):
        brackets = ", with 95% intervals" if with_intervals and any(cost.overhead_interval for cost in costs) else ""
        yield f"Times are medians per image, in batches of {' or '.join(map(str, sizes))}{brackets}."


def _on_untimed_rows(rows: list[PooledResult]) -> Iterator[str]:
    """Footnotes on why any of a table's times are missing."""
    untimed = [row for row in rows if row.mean(lambda result: result.cost.latency_ms) is None]
    for cause, members in pooling.grouped(untimed, lambda row: row.first.cost.untimed).items():
        if cause:
            missing = "milliseconds" if members[0].first.cost.timing else "time"
            names = "any row" if len(members) == len(rows) else "; ".join(dict.fromkeys(map(_name_in_full, members)))
            yield f"No {missing} for {names}: {cause}. The next run tries again."


def _model_and_defense(result: Result) -> str:
    """How a table's footnote refers to a result: "model / defence", by the names that the table shows."""
    return f"{result.names.model} / {result.names.defense}"


def _name_in_full(row: PooledResult) -> str:
    """How a table's footnote refers to one of its rows: "model / defence at eps"."""
    return f"{row.first.names.model} / {row.name} at {row.first.setup.eps}"
