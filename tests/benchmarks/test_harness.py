"""The benchmark must be able to say no: to a wrong peer, a missed target and another machine's figures."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks import checkout, memory, workloads
from benchmarks.peers import agreement, render, results, targets
from benchmarks.peers.contenders import Call, autograd, functional
from benchmarks.peers.measure import measure
from benchmarks.peers.races import FIRST_ORDER, Race

CPU = torch.device("cpu")
MACHINE = {"processor": "Some CPU", "device": "cpu", "threads": 2, "torch": "2.13.0"}
STORED_V1 = """{
 "format_version": 1,
 "machine": {"processor": "Some CPU", "device": "cpu", "threads": 2, "torch": "2.13.0"},
 "peers": {"opacus": "1.6.0"},
 "records": {"mlp": {"norms": {
  "plain": {"status": "ok", "peak_bytes": 100, "seconds": 0.01, "passes": 1.0, "spread": 0.02, "samples": 9},
  "exgrad": {"status": "ok", "peak_bytes": 250, "seconds": 0.008, "passes": 0.8, "spread": 0.1, "samples": 9},
  "loop": {"status": "ok", "peak_bytes": 90, "seconds": 0.2, "passes": 20.0, "spread": null, "samples": 1},
  "backpack": {"status": "ok", "peak_bytes": 9, "seconds": 0.016, "passes": 1.6, "spread": 0.1, "samples": 9},
  "jax": {"status": "ok", "peak_bytes": 90, "seconds": 0.004, "passes": 0.4, "spread": 0.1, "samples": 9},
  "opacus-ghost": {"status": "disagrees", "detail": "relative error 0.5"}
 }}}
}"""


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(STORED_V1)
    return path


def run_race(race):
    return dict(measure(workloads.build("tiny-mlp", CPU), {"race": race}, budget=0.005))["race"]


@pytest.mark.parametrize("quantity", FIRST_ORDER)
def test_torch_func_and_the_loop_agree(quantity):
    race = Race(
        [], {"peer": partial(functional.eager, quantity=quantity)}, partial(autograd.loop, quantity=quantity)
    )
    record = run_race(race)["peer"]
    assert record["error"] < 1e-5
    assert record["passes"] > 0


def test_bad_peers_are_recorded_and_not_timed():
    loop = partial(autograd.loop, quantity="norms")

    def missing(work):
        raise ModuleNotFoundError("No module named 'peer'")

    contenders = {
        "missing": missing,
        "raises": lambda work: Call(lambda: 1 / 0),
        "disagrees": lambda work: Call(lambda: loop(work).run().flip(0)),
        "ok": loop,
    }
    records = run_race(Race([], contenders, loop))
    assert [records[name]["status"] for name in contenders] == list(contenders)
    assert [name for name in contenders if "passes" in records[name]] == ["ok"]


@pytest.mark.parametrize("fault", [100.0, torch.nan])
def test_one_wrong_entry_shows_in_the_digest(fault):
    right = torch.randn(3, 300, 300, generator=torch.Generator().manual_seed(0))
    wrong = right.clone()
    wrong[-1, -1, -1] = fault
    assert agreement.error(agreement.projections(wrong), agreement.projections(right)) > agreement.TOLERANCE


def test_peak_counts_freed_tensors_and_numpy():
    def allocate():
        for _ in range(3):
            torch.empty(4 * memory.MIB, dtype=torch.uint8)
        return np.empty(memory.MIB, np.uint8)

    assert memory.peak_of(allocate, CPU, with_numpy=True)[1] == pytest.approx(5 * memory.MIB, rel=0.01)


def test_targets_are_judged_from_a_stored_v1(stored):
    verdicts = {
        target.title: target.judge(results.load(stored))
        for target in targets.TARGETS
        if (target.workload, target.quantity) == ("mlp", "norms")
    }
    assert verdicts == {
        targets.EAGER: (2.0, True),
        targets.AGAINST_COMPILED: (0.5, False),
        "plain passes": (0.8, True),
        "peak memory over a plain pass's": (2.5, False),
    }


def test_merging_keeps_the_other_contenders(stored):
    records = {"exgrad": {"status": "raises", "detail": ""}, "jax": {"status": "missing", "detail": ""}}
    results.merge(stored, MACHINE, "mlp", "norms", records)
    merged = results.load(stored)["records"]["mlp"]["norms"]
    assert merged == json.loads(STORED_V1)["records"]["mlp"]["norms"] | {"exgrad": records["exgrad"]}
    assert targets.TARGETS[0].judge(results.load(stored)) == (None, False)  # raising is a miss, not a gap


def test_other_machines_and_newer_files_are_refused(stored):
    with pytest.raises(ValueError, match="--results"):
        results.merge(stored, MACHINE | {"threads": 8}, "mlp", "norms", {})
    assert stored.read_text() == STORED_V1
    stored.write_text(STORED_V1.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ValueError, match="newer"):
        results.load(stored)


def test_rendering_replaces_only_its_own_part_of_the_page(stored, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"above\n{render.BEGIN}\nstale\n{render.END}\nbelow\n")
    render.write_page(results.load(stored), page)
    text = page.read_text(encoding="utf-8")
    assert text.startswith("above\n") and text.endswith("\nbelow\n") and "stale" not in text
    assert "| 1.60 ±5% backpack | 2.00 | 0.40 ±5% jax | 0.50 |" in text and "missed" not in text
    assert (tmp_path / render.CHART).stat().st_size > 1000


def test_another_checkout_is_compared_round_by_round():
    seconds = {"plain": [1, 2, 10], "exgrad": [2, 4, 20], "other": [4, 8, 10]}
    assert checkout.figures(seconds) == {"this": 2, "other": 4, "ratio": 0.5, "spread": 1.5}
