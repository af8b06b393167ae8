"""Finished runs, stored so that an interrupted experiment resumes where it stopped."""

import json

FORMAT_VERSION = 1


class Runs:
    """One JSON line per run."""

    def __init__(self, path):
        self._path = path
        self._curves = {}
        for line in path.read_text().splitlines() if path.exists() else []:
            try:
                run = json.loads(line)
            except json.JSONDecodeError:
                continue  # cut short by an interruption
            if run["format_version"] > FORMAT_VERSION:
                raise ValueError(f"{path} was written by a newer version. Move it away, or update.")
            self._curves[tuple(run["key"])] = run["curve"]

    def curve(self, key, train):
        """The curve stored under ``key``, which ``train()`` gives the first time."""
        if key not in self._curves:
            self._curves[key] = train()
            run = {"format_version": FORMAT_VERSION, "key": key, "curve": self._curves[key]}
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a") as file:
                file.write("\n" + json.dumps(run))
        return self._curves[key]
