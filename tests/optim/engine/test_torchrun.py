"""The examples of distributed use in docs/data.md, run as that page says."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def run_example(position, folder):
    page = (ROOT / "docs" / "data.md").read_text(encoding="utf-8").partition("## Distributed use")[2]
    (folder / "train.py").write_text(
        re.findall(r"```python\n(.*?)```", page, re.DOTALL)[position], encoding="utf-8"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    finished = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address, "train.py"],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_the_first_trains_one_model_on_two_ranks(tmp_path):
    output = run_example(0, tmp_path)
    first, second = sorted(re.findall(r"rank (\d): loss ([\d.]+), noise scale (\d+\.\d+)", output))
    assert (first[0], second[0]) == ("0", "1")
    assert first[1:] == second[1:]
    assert float(first[1]) < 0.2  # from about log 3


@pytest.mark.exhaustive
def test_the_second_saves_a_shard_on_each_rank(tmp_path):
    run_example(1, tmp_path)
    assert len(list((tmp_path / "checkpoint").glob("*.distcp"))) == 2
