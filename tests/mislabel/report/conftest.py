import numpy as np
import pandas as pd
import pytest

from tests.mislabel.problems import blobs

NAMES = ["</script><b>bold</b>", '=SUM(1,"2")', "@é & {{ 7 }}", "plain"]
MARKUP = "<img src=x onerror=\"document.title='ran'\"> is to be shown just as it is written here"


@pytest.fixture(scope="session")
def report(exgrad, tmp_path_factory):
    """Save a table, and write its report beside it."""

    def make(table, *options, name="train.csv", separator=","):
        folder = tmp_path_factory.mktemp("report")
        table.to_csv(folder / name, index=False, sep=separator)
        result = exgrad("mislabels", folder / name, "--out", folder, "--quiet", *options)
        assert result.exit_code == 0, result.output
        return folder

    return make


@pytest.fixture(scope="session")
def points():
    """Rows 3, 40 and 77 are labelled as the next class, and row 1 has no label."""
    inputs, labels, _ = blobs(classes=4)
    table = pd.DataFrame(inputs.round(3), columns=["<u>a</u>", "b", "c", "d"])
    table = table.assign(empty=None, note=MARKUP, label=np.array(NAMES, object)[labels])
    table.loc[1, "label"] = None
    return table


@pytest.fixture(scope="session")
def folder(report, points):
    return report(points, name="a&b.csv")


@pytest.fixture(scope="session")
def readers(tmp_path_factory):
    """Each browser starts once, when it is first asked for."""
    from tests.mislabel.report import browsers

    started = {}

    def reader(name, *, storage=True):
        if (name, storage) not in started:
            downloads = tmp_path_factory.mktemp("downloads")
            started[name, storage] = browsers.Reader(
                getattr(browsers, name)(downloads, storage=storage), downloads
            )
        return started[name, storage]

    yield reader
    for one in started.values():
        one.browser.quit()


@pytest.fixture
def reader(readers, request):
    reader = readers(getattr(request, "param", "chromium"))
    yield reader
    reader.forget()


@pytest.fixture
def page(reader, folder):
    return reader.open(folder)
