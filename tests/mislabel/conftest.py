import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from exgrad.cli.commands import app
from tests.mislabel.problems import blobs


@pytest.fixture(scope="session")
def exgrad():
    """Run the command line in this process."""
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def table():
    """Rows 3, 40 and 77 have the wrong label, and row 5 has none."""
    inputs, labels, _ = blobs(90)
    table = pd.DataFrame(
        {
            "price": (1500 + 100 * inputs[:, 0]).round(2),
            "label": np.array(["007", "NA", "None"], object)[labels],
        }
    )
    table = table.assign(depth=inputs[:, 1].round(3), count=(150 * inputs[:, 2]).astype(int))
    table["city"] = np.random.default_rng(0).choice(["Zürich", "São Paulo; SP", 'The "Big" Apple, NY'], 90)
    table.loc[5, "label"] = table.loc[8, "price"] = None
    return table
