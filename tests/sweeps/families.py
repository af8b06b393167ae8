"""Compare model families of Hugging Face, timm, PEFT and graph learning with the loop, and count their backward passes.

python -m tests.sweeps.families [PATTERN ...]
"""

import sys
import traceback
from collections import Counter
from fnmatch import fnmatchcase
from importlib.util import find_spec

import transformers

from tests.families import adapters, graphs, hugging_face, timm_models, trial

GROUPS = {
    "Hugging Face": hugging_face.FAMILIES,
    "timm": timm_models.FAMILIES if find_spec("timm") else {},
    "PEFT": adapters.FAMILIES,
    "graphs": graphs.FAMILIES,
}


def main(patterns):
    transformers.logging.set_verbosity_error()
    failed, tally = [], {group: Counter() for group in GROUPS}
    for group, families in GROUPS.items():
        for name, build in families.items():
            if not any(fnmatchcase(name, pattern) or group == pattern for pattern in patterns):
                continue
            tally[group]["tried"] += 1
            try:
                passes, notes = trial.run(build)
            except Exception:
                failed.append(name)
                print(f"{name}: FAILED\n{traceback.format_exc(limit=-2)}", flush=True)
                continue
            tally[group].update({"match the loop": 1, "take one pass": int(passes == 1)})
            print(f"{name}: {passes}", *notes, sep="\n    ", flush=True)
    for group, counts in tally.items():
        if counts:
            print(f"{group}: " + ", ".join(f"{count} {what}" for what, count in counts.items()))
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
