"""Which attacks a row gets, and which flags it earns, follow from declarations and never from names."""

from pathlib import Path

import pytest

from bench.config import suite
from bench.config.plugins import Plugins
from bench.execution.planning.attack_choice import RowFacts, choose
from bench.store.notes import Traits
from tests.helpers import PLUGINS, run

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
SOUND = RowFacts(Traits())
BASELINE = RowFacts(Traits(), is_baseline=True)
RANDOM = RowFacts(Traits(flags=["randomized"]))
FLAT = RowFacts(Traits(flags=["no-gradients"]))
FLAT_BASELINE = FLAT._replace(is_baseline=True)
SURROGATE = SOUND._replace(has_surrogate=True)
AUTOATTACK = "apgd-ce apgd-t fab-t square"


@pytest.mark.parametrize(
    ("attacks", "row", "others", "columns"),
    [
        ("pgd", SOUND, [BASELINE], ["pgd"]),
        ("none", RANDOM, [BASELINE], []),
        ("pgd", RANDOM, [BASELINE], ["pgd", "transfer", "eot"]),
        ("pgd", FLAT, [BASELINE], ["pgd", "transfer", "bpda"]),
        ("pgd", SURROGATE, [BASELINE], ["pgd", "transfer", "bpda"]),
        ("pgd", BASELINE, [RANDOM], ["pgd", "transfer"]),
        ("pgd", BASELINE, [SURROGATE], ["pgd", "transfer"]),
        ("pgd", FLAT_BASELINE, [], ["pgd", "transfer", "square"]),
        ("autoattack", FLAT_BASELINE, [], [AUTOATTACK, "transfer"]),
        ("fast", BASELINE, [FLAT], ["fast", "transfer"]),
        ("fast,transfer", FLAT, [BASELINE], ["bpda best-piece fast square", "transfer", "bpda"]),
        ("eot", RANDOM, [BASELINE], ["eot", "transfer"]),
    ],
)
def test_the_choice_of_attacks(attacks, row, others, columns):
    plugins = Plugins(suite.resolve("demo", {"attacks": attacks})[0])
    chosen = choose(row, [row, *others], plugins.attacks, plugins.attacks_by_weakness)
    assert [" ".join(stage.name for stage in stages) for stages in chosen.values()] == columns


@pytest.mark.parametrize(
    ("name", "declaration", "flagged"),
    [("Mine", "relies_on = 'gradients'", True), ("Mine", "gradients = 'direct'", True), ("pgd", "pass", False)],
)
def test_a_plugin_counts_as_a_gradient_attack_by_what_it_declares(toy, name, declaration, flagged):
    Path("mine.py").write_text(f"{PLUGINS.read_text()}\nclass {name}(Fgsm):\n    {declaration}\n")
    row = run(*toy, "--n", 60, "--attacks", f"mine.py:{name}", "--defenses", f"{PLUGINS}:Detach")["Detach"]
    assert ("transfer-beats-direct" in row["flags"]) == flagged
