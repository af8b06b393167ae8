import re
import subprocess
import sys

import exgrad


def test_the_demo_reports_what_it_measured(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "exgrad", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "factored" in result.stdout and result.stdout.count("Frobenius norm") == 8
    assert float(re.search(r"relative difference (\S+)", result.stdout)[1]) < 1e-5
    assert int(re.search(r"(\d+) by the combined score", result.stdout)[1]) >= 40
    assert (tmp_path / "exgrad-demo" / "report.html").stat().st_size > 0


def test_the_command_prints_the_version():
    printed = subprocess.check_output([sys.executable, "-m", "exgrad", "--version"], text=True)
    assert printed == f"exgrad {exgrad.__version__}\n" and re.fullmatch(r"\d+\.\d+\.\d+", exgrad.__version__)


def test_importing_exgrad_loads_only_the_core():
    heavy = "sklearn", "scipy", "pandas", "rich", "typer", "matplotlib", "exgrad.optim", "exgrad.data"
    code = f"import sys, exgrad; print([name for name in {heavy} if name in sys.modules]); exgrad.optim.ExactAdaGrad"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )
