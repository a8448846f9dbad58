import numpy as np
import pytest

from attacks.audit.rays import RayS
from reports.analysis import audit_verdict
from reports.rows import Audit


def audit(enabled=True, failing=None, **reported):
    tests = {
        name: {"passed": name != failing, "result": "so"} for name in ("unbounded", "faithful", "planted", "converged")
    }
    return Audit(enabled, np.ones(48, bool), **{"checks": {"attack": "A", "tests": tests}, "tested": 48} | reported)


@pytest.mark.parametrize(
    ("reported", "reason"),
    [
        (audit(enabled=False), "not audited"),
        (audit(errors={"B": "KeyError"}), "the attack by B raised (KeyError)"),
        (audit(checks=None), "hasn't finished"),
        (audit(checks={}), "no gradient attack"),
        *(
            (audit(failing=name), f'failed the test "{name}"')
            for name in ("unbounded", "faithful", "planted", "converged")
        ),
        (audit(fell_when_tested=3), "longer runs broke 3 more of 48"),
    ],
)
def test_each_sign_of_failure_is_a_doubt(reported, reason):
    assert reason in audit_verdict.doubt(reported, unaudited=0)


def test_it_vouches_only_for_images_that_it_has_attacked():
    reported = audit(fell_when_tested=2, inapplicable={"B"})
    assert audit_verdict.doubt(reported, unaudited=0) is None
    assert audit_verdict.doubt(reported, unaudited=1) == audit_verdict.UNFINISHED


def test_each_piece_ran_or_did_not_apply_or_failed():
    reported = audit(taken=dict.fromkeys("ABC"), inapplicable={"B"}, errors={"C": "KeyError"})
    assert audit_verdict.pieces(reported) == {"A": "ran", "B": "didn't apply", "C": "failed"}


def test_longer_runs_that_went_on_until_they_broke_nothing_leave_no_doubt():
    reported = audit(fell_when_tested=9)
    reported.checks["goes_on"] = True
    assert audit_verdict.doubt(reported, unaudited=0) is None


def test_images_that_only_rays_breaks_are_a_doubt():
    def with_rays(count):
        return audit(taken={RayS.title: np.arange(48) < count})

    assert "RayS broke 3 images" in audit_verdict.doubt(with_rays(3), unaudited=0)
    assert audit_verdict.doubt(with_rays(2), unaudited=0) is None
