import numpy as np
import pytest

from reports.analysis import account
from reports.result import Audit, AuditTestOutcome, AuditTests
from tests.reports.sample import result_of


@pytest.fixture
def audited():
    """A result whose three images are all robust and audited, and whose audit has failed no test."""
    result = result_of("mine", {"clean": [True] * 3, "pgd": [True] * 3})
    tests = AuditTests("PGD", {"planted": AuditTestOutcome(passed=None, result="")})
    result.audit = Audit(enabled=True, attacked=np.ones(3, bool), tests=tests)
    return result


def test_a_finished_audit_leaves_no_doubt(audited):
    assert account.doubt(audited) is None


def test_no_gain_is_better_on_images_that_the_audit_has_not_attacked(audited):
    audited.audit.attacked[2] = False
    assert "hasn't finished" in account.doubt(audited)


def test_an_adaptive_attack_that_raised_is_a_doubt(audited):
    audited.audit.errors["PGD"] = "AssertionError"
    assert "raised" in account.doubt(audited)
