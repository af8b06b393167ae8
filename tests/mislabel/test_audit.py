import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.exceptions import NotFittedError

from exgrad import ExgradError
from exgrad.mislabel import MislabelDetector
from exgrad.mislabel.spot_check import audited_rate, draw_sample, stratified_rate
from tests.mislabel.problems import blobs


@pytest.fixture(scope="module")
def detector():
    return MislabelDetector(0, checkpoints=2).fit(*blobs()[:2])


@pytest.mark.parametrize(("rate", "insight"), [(0.03, 4), (0.2, 1.5), (0.45, 1), (0.3, 0), (0.3, -2)])
def test_the_interval_holds_the_truth_however_good_the_ranking(rate, insight):
    rng = np.random.default_rng(0)
    wrong = rng.random(3000) < rate
    ranking = np.argsort(-(insight * wrong + rng.normal(size=3000)))
    samples = (draw_sample(ranking, 200, seed).examples for seed in range(300))
    values, low, high = np.array([audited_rate(ranking, rows, wrong[rows]) for rows in samples]).T
    assert values.mean() == pytest.approx(wrong.mean(), abs=0.005)
    assert np.mean((low <= wrong.mean()) & (wrong.mean() <= high)) >= 0.92
    if insight > 0 and rate > 0.1:
        uniform = binomtest(round(200 * wrong.mean()), 200).proportion_ci(method="wilson")
        assert np.mean(high - low) < uniform.high - uniform.low


def test_one_stratum_gives_wilsons_interval():
    expected = binomtest(7, 50).proportion_ci(method="wilson")
    assert stratified_rate([10**12], [50], [7]) == pytest.approx((0.14, *expected))


def test_checking_every_row_leaves_no_doubt(detector):
    rows = detector.audit_rows()
    assert sorted(rows) == list(range(120))
    assert detector.audited_rate(rows, rows < 30) == pytest.approx((0.25, 0.25, 0.25))


def test_rows_from_the_top_alone_say_little_of_the_rest(detector):
    rate = detector.audited_rate(detector.scores_.argsort()[-5:], [True] * 5)
    assert rate.low < 0.05 and rate.high == 1


def test_an_audit_is_repeatable_and_can_be_extended(detector):
    assert detector.audit_rows(30).tolist() == detector.audit_rows(30, seed=0).tolist()
    assert set(detector.audit_rows(30)) < set(detector.audit_rows(60)) != set(detector.audit_rows(60, seed=1))


@pytest.mark.parametrize(
    ("rows", "wrong", "message"),
    [
        ([], [], "empty"),
        ([120], [1], "0 to 119"),
        ([1, 1], [0, 0], "twice"),
        ([1, 2], [1], "True or False"),
        ([1], [np.nan], "True or False"),
    ],
)
def test_bad_verdicts_are_named(rows, wrong, message, detector):
    with pytest.raises(ExgradError, match=message):
        detector.audited_rate(rows, wrong)


def test_an_audit_needs_a_fit():
    with pytest.raises(NotFittedError):
        MislabelDetector().audit_rows()
