import numpy as np
import pytest
import torch

from exgrad import ExgradError, checks

GIB = 2**30


@pytest.mark.parametrize("value", [3, np.int64(3), torch.tensor(3)])
def test_whole_numbers_of_any_type_are_counts(value):
    count = checks.require_count(value, "size", most=3)
    assert (count, type(count)) == (3, int)


@pytest.mark.parametrize("value", [0, 4, True, 2.0, "2", None])
def test_anything_else_is_refused_with_its_bounds(value):
    with pytest.raises(ExgradError, match=r"size=.*from 1 to 3"):
        checks.require_count(value, "size", most=3)


@pytest.mark.parametrize(("controller", "unlimited"), [("", "max"), ("memory", str(2**63))])
def test_the_limit_of_an_enclosing_container_counts(tmp_path, monkeypatch, controller, unlimited):
    _, limit, use, cache = checks._CGROUP_FILES[controller]
    for group, most in (("pod/job", unlimited), ("pod", GIB)):
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / group / limit).write_text(f"{most}\n")
        (tmp_path / group / use).write_text(f"{GIB * 3 // 4}\n")
        (tmp_path / group / "memory.stat").write_text(f"anon 1\n{cache} {GIB // 4}\n")
    (tmp_path / "own").write_text(f"2:cpu:/\n1:{controller}:/pod/job\n")
    monkeypatch.setattr(checks, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setitem(checks._CGROUP_FILES, controller, (tmp_path, limit, use, cache))
    checks.require_memory(GIB // 2, torch.device("cpu"), "The result", "Use less.")
    with pytest.raises(ExgradError, match=r"The result needs 1\.07 GB, but only 537 MB .* Use less"):
        checks.require_memory(GIB, torch.device("cpu"), "The result", "Use less.")
