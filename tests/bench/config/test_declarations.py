from pathlib import Path

import pytest

from tests.helpers import PLUGINS, refusal


@pytest.mark.parametrize(
    ("option", "base", "declaration", "message"),
    [
        ("--defenses", "Detach", "needs = {'trian'}", "'head', 'train', 'threat' or 'layers'"),
        ("--defenses", "Detach", "randomized = 'sometimes'", "declares randomized"),
        ("--attacks", "Fgsm", "cost = 100", "declares cost"),
        ("--attacks", "Fgsm", "uses_hints = True", "'always' or 'defended'"),
        ("--attacks", "Fgsm", "gradients = 'drect'", "'direct'"),
    ],
)
def test_a_wrong_declaration_is_refused(toy, option, base, declaration, message):
    Path("mine.py").write_text(f"{PLUGINS.read_text()}\nclass Mine({base}):\n    {declaration}\n")
    assert message in refusal("run", *toy, option, "mine.py:Mine")
