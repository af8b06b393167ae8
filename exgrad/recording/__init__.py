"""Records the torch calls that our own code makes, so that a later call with like tensors makes only those.

On a small model, analysing and planning take longer than the arithmetic, and give the same answer at every step.
"""

from exgrad.recording.memo import Memo
from exgrad.recording.program import Deviation, Run
from exgrad.recording.recorder import Recorder, atomic, spoil

__all__ = ["Deviation", "Memo", "Recorder", "Run", "atomic", "spoil"]
