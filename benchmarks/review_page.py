"""How long a reader waits for a long report in Chromium, when all but its last 100 suspects are decided.

exgrad mislabels letter.csv.gz --max-suspects 5000 --out letter
python -m benchmarks.review_page letter
"""

import shutil
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from exgrad.mislabel import MislabelDetector
from experiments import datasets, quick
from tests.mislabel.report.browsers import Reader, chromium

# Each is timed with the layout that it causes.
ACTIONS = {
    "decide": "list.card().decide(list.current % 2 ? DROP : keeping(list.card().example)); list.advance()",
    "turn the page": "list.goTo(list.start ? 0 : PAGE_SIZE)",
    "sort": "changeFilters({sort: filters.sort === 'label' ? 'suggested' : 'label'})",
    "search": "changeFilters({sort: 'score', search: filters.search === '1' ? '2' : '1'})",
}


def milliseconds(reader, action):
    return reader.run(
        f"const start = performance.now(); {action}; document.body.offsetHeight; return performance.now() - start"
    )


def measure(reader, folder):
    reader.open(folder).run("decide(report.suspects.slice(0, -100).map((one) => [one, keeping(one)]))")
    opening = "return performance.getEntriesByType('navigation')[0].loadEventStart"
    times = {"open": median(reader.open(folder).run(opening) for _ in range(3))}
    before = reader.decided()
    times |= {
        name: median(milliseconds(reader, action) for _ in range(9)) for name, action in ACTIONS.items()
    }
    assert reader.decided() > before
    reader.forget()
    return times


def small_report():
    inputs, labels = (part[:200].numpy() for part in datasets.digits())
    folder = quick.folder("report")
    MislabelDetector().fit(inputs, labels).write_report(folder)
    return folder


if __name__ == "__main__":
    parser = quick.parser(__doc__)
    parser.add_argument("folders", type=Path, nargs=quick.either("+", "*"), help="each holds a report")
    folders = parser.parse_args().folders
    if not shutil.which("chromedriver"):
        print("Nothing was timed: this needs Chromium and its driver.")
        sys.exit(not quick.ON)
    with TemporaryDirectory() as downloads, chromium(downloads) as browser:
        for folder in folders or [small_report()]:
            times = measure(Reader(browser, Path(downloads)), folder.resolve())
            size = (folder / "report.html").stat().st_size / 1e6
            print(
                f"{folder.name}: {size:.1f} MB,",
                ", ".join(f"{name} {ms:.0f} ms" for name, ms in times.items()),
            )
