"""How long a reader waits for a long report in Chromium, when all but its last 100 suspects are decided.

exgrad mislabels letter.csv.gz --max-suspects 5000 --out letter
python -m benchmarks.review_page letter
"""

import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.mislabel.report.browsers import Reader, chromium

# Each is timed with the layout that it causes.
ACTIONS = {
    "decide": "document.body.dispatchEvent(new KeyboardEvent('keydown', {key: 'k', bubbles: true}))",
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


if __name__ == "__main__":
    with TemporaryDirectory() as downloads, chromium(downloads) as browser:
        for folder in map(Path, sys.argv[1:]):
            times = measure(Reader(browser, Path(downloads)), folder.resolve())
            size = (folder / "report.html").stat().st_size / 1e6
            print(
                f"{folder.name}: {size:.1f} MB,",
                ", ".join(f"{name} {ms:.0f} ms" for name, ms in times.items()),
            )
