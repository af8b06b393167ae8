"""The probe of the whole graph, as the oracle for the owners that are found without it."""

import torch

from exgrad.capture import Capture, Options
from exgrad.graph.calls import no_side_effects
from exgrad.ops.base import Unowned
from exgrad.ops.tables import NOBODY
from exgrad.ownership.owners import as_table


@no_side_effects
def check_owners(losses, tensors):
    count = len(losses)
    capture = Capture([losses], [1], count, list(tensors))
    states = capture.division(at_this_point=True).owners
    unowned = {edge.node_id for edge, state in states.items() if isinstance(state, Unowned)}
    owned = {edge.node_id for edge in states} - unowned
    verdicts = capture.probe(capture.graph.seeded([torch.ones_like(losses)]), Options(), owned)
    assert verdicts.owned == owned
    for edge, owners in verdicts.owners.items():
        shape, node = capture.graph.shape(edge), capture.graph.nodes[edge.node_id]
        found, claimed = (as_table(each, shape, count) for each in (owners, states[edge]))
        assert ((found == claimed) | (found == NOBODY)).all(), node.name
