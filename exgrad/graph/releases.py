"""What differs between the releases of torch."""

from __future__ import annotations

import torch


class recomputing_once:
    """Within it, and within others for the same ``group``, a checkpointed segment is recomputed only once."""

    def __init__(self, group: object = None) -> None:
        self._group = group or object()

    def __enter__(self) -> None:
        self._outer = torch._C._get_graph_exec_group()
        torch._C._set_graph_exec_group(self._group)  # type: ignore[arg-type]

    def __exit__(self, *_: object) -> None:
        torch._C._set_graph_exec_group(self._outer)
