import json
import os
import socket
import subprocess
import sys
import types
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from tests.mislabel.problems import WRONG, stripes

SIGNALS = "noise_odds,aum,neighbour_cosine,vog,loss_vog,gradient_variance,self_influence,gradient_norm"
RESULTS = ["report.html", "scores.csv", "summary.json"]
KILLED_AT_CHECKPOINT_5 = """
import os, sys
from exgrad.cli import main
from exgrad.mislabel import Tracker
record, calls = Tracker.record, []
def dying(self, lr):
    calls.append(lr)
    os._exit(9) if len(calls) == 5 else record(self, lr)
Tracker.record = dying
main(sys.argv[1:])
"""


@pytest.fixture
def data(table, tmp_path):
    table.to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def read_scores(folder):
    return pd.read_csv(
        folder / "scores.csv", dtype={"label": str, "suggested_label": str}, keep_default_na=False
    )


def test_it_writes_three_results_and_prints_the_suspects(exgrad, data, tmp_path):
    result = exgrad("mislabels", data, "--label", "Label", "--out", tmp_path / "out")
    assert result.exit_code == 0 and sorted(contents(tmp_path / "out")) == RESULTS
    scores = read_scores(tmp_path / "out")
    assert (
        ",".join(scores)
        == "row,label,suggested_label,score,flagged,"
        + SIGNALS
        + ",held_out_odds,neighbour_vote,duplicate_group,line"
    )
    assert scores["score"].is_monotonic_decreasing and sorted(scores["row"]) == [*range(5), *range(6, 90)]
    top = scores[:3].sort_values("row")[["row", "label", "suggested_label"]]
    assert top.to_numpy().tolist() == [[3, "NA", "007"], [40, "None", "NA"], [77, "007", "None"]]
    assert scores["flagged"][:2].all() and not scores["flagged"][3:].any()

    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["format_version"] == 1 and summary["flagged"] == scores["flagged"].sum()
    assert (summary["rows"], summary["labelled"], summary["unlabelled_rows"]) == (90, 89, [5])
    assert "held-out accuracy" in result.stdout and "Training" in result.stderr
    assert f"\n{scores['row'][0]} " in result.stdout


def test_a_folder_of_images_is_scored_with_its_paths(exgrad, tmp_path):
    for row, (pixels, label) in enumerate(zip(*stripes(40), strict=True)):
        folder = tmp_path / "images" / ["down", "level"][label ^ (row == WRONG[0])]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((60 + row, 60)).save(folder / f"{row}.jpg")
    result = exgrad("mislabels", tmp_path / "images", "--out", tmp_path, "--quiet")
    assert result.output == ""
    assert read_scores(tmp_path).loc[0, ["path", "suggested_label"]].tolist() == ["down/3.jpg", "level"]
    assert '"picture":"data:image/jpeg' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--label", "kind"], "Its columns are 'price', 'label', 'depth', 'count', 'city'"),
        (["--label", "depth"], "continuous"),
        (["--ignore", "town"], "no column 'town'"),
        (["--seed", "-1"], "--seed=-1"),
        (["--device", "abacus"], "'abacus' cannot be used"),
        (["--encoding", "klingon"], "unknown"),
        (["--out", "data.csv"], "need a folder"),
        (["--out", "data.csv/inside"], "Nothing could be written"),
        (["--apply", "nothing.csv"], "does not exist"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(arguments, message, exgrad, data, monkeypatch):
    monkeypatch.chdir(data.parent)
    result = exgrad("mislabels", data, "--quiet", *arguments)
    assert result.exit_code == 2 and message in result.stderr and result.stderr.count("\n") == 1
    assert os.listdir() == ["data.csv"]


def test_a_failed_write_leaves_the_earlier_results_whole(exgrad, data, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    for name in RESULTS:
        (tmp_path / "out" / name).write_text("earlier")
    write = Path.write_bytes

    def until_the_disk_is_full(path, content):
        write(path, content[:10])
        if "scores" in path.name:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", until_the_disk_is_full)
    result = exgrad("mislabels", data, "--out", tmp_path / "out")
    assert result.exit_code == 2 and "No space left" in result.stderr
    left = contents(tmp_path / "out")
    assert left.pop("unfinished-run.npz") and left == dict.fromkeys(RESULTS, b"earlier")


def test_a_killed_run_continues_under_torchrun_and_writes_one_report(exgrad, data, tmp_path):
    command = ["mislabels", data, "--out", tmp_path / "out"]
    assert subprocess.run([sys.executable, "-c", KILLED_AT_CHECKPOINT_5, *command, "--quiet"]).returncode == 9
    assert list(contents(tmp_path / "out")) == ["unfinished-run.npz"]

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    resumed = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            *address,
            "-m",
            "exgrad",
            *command,
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stdout.count("Report:") == 1 and "resumed after checkpoint 4" in resumed.stderr
    assert sorted(contents(tmp_path / "out")) == RESULTS
    exgrad("mislabels", data, "--out", tmp_path / "whole")
    # Other thread counts may round differently.
    ours, whole = (read_scores(tmp_path / name).set_index("row").sort_index() for name in ("out", "whole"))
    pd.testing.assert_frame_equal(ours, whole, rtol=1e-3, atol=1e-3)


def test_help_needs_no_heavy_imports():
    heavy = "print(*{'pandas', 'sklearn', 'PIL'} & set(sys.modules))"
    script = f"import sys, exgrad.cli; {heavy}; exgrad.cli.main(['--help'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("\nUsage: exgrad") and "mislabels" in result.stdout


def test_demo_is_given_its_folder(exgrad, monkeypatch):
    folders = []
    monkeypatch.setitem(sys.modules, "exgrad.cli.demo", types.SimpleNamespace(run=folders.append))
    assert exgrad("demo").exit_code == exgrad("demo", "--out", "here").exit_code == 0
    assert folders == [Path("exgrad-demo"), Path("here")]
