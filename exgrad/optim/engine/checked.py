"""The base class of LevenbergMarquardt."""

from typing import Any, ClassVar

from torch.optim.optimizer import Optimizer, ParamsT

from exgrad.data import Group, Ranks
from exgrad.optim.engine import checkpoint, groups
from exgrad.optim.engine.options import Rule
from exgrad.optim.engine.slots import Slot, slots_of
from exgrad.optim.engine.team import Team
from exgrad.optim.engine.trees import Tree, wide

__all__ = ["CheckedOptimizer", "Slot"]


class CheckedOptimizer(Optimizer):
    _rules: ClassVar[dict[str, Rule]] = {}
    _same_in_all_groups: ClassVar[tuple[str, ...]] = ()
    _added_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, params: ParamsT, group: Group, **defaults: Any) -> None:
        groups.initialize(self, params, self._rules, **defaults)
        self._team = Team(group)
        self._ranks()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        groups.add(self, param_group, self._rules, self._check_groups)

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.load(self, state_dict, self._all_rules(), lambda key, saved, p: wide(p.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_team": self._team}

    def _all_rules(self) -> dict[str, Rule]:
        return {
            name: rule._replace(
                is_shared=name in self._same_in_all_groups, former=self._added_options.get(name)
            )
            for name, rule in self._rules.items()
        }

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        raise NotImplementedError

    def _start_blank_if_asked(self) -> bool:
        slots = checkpoint.slots_to_start(self)
        self.state.update({slot.parameter: self._blank_state(slot) for slot in slots})
        return bool(slots)

    def _compare_weights(self, parameters: Tree, ranks: Ranks) -> None:
        self._team.has_replicas(ranks, parameters)

    def _option(self, name: str) -> Any:
        return self.param_groups[0][name]

    def _ranks(self) -> Ranks:
        return self._team.ranks(self)

    def _peek_shared_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.state.get(self._slots()[0].parameter, {})
        return state

    def _slots(self) -> list[Slot]:
        return slots_of(self)

    def _check_groups(self) -> None:
        groups.check(self, self._all_rules())
