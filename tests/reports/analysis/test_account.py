import numpy as np

from reports.analysis import account
from reports.rows import Audit, Row


def test_no_gain_is_better_on_images_that_the_audit_has_not_attacked():
    labels = np.zeros(3, int)
    predictions = {"clean": labels, "pgd": labels}
    row = Row("mine", "data", "model", "mine", "Linf", "0.1", 0.1, 3, 10, labels=labels, predictions=predictions)
    passed = {"attack": "", "tests": {"planted": {"passed": None, "result": ""}}}
    row.audit = Audit(True, np.array([True, True, False]), checks=passed)
    assert "hasn't finished" in account.doubt(row)
    row.audit.attacked[2] = True
    assert account.doubt(row) is None
    row.audit.errors[""] = "AssertionError"
    assert "raised" in account.doubt(row)
