"""The search for a rival's rate. Rates are powers of 2, and are given here by their exponents."""

from exgrad.optim.comparing.rival import Key, Runs

_FARTHEST = 100  # float32 ends soon after 2¹⁰⁰
_ROUNDING = 1e-5
_LOOK_BELOW = 3


def runs_so_far(runs: Runs, starts: dict[str, int], seed: int, seeds: range) -> tuple[list[Key], list[Key]]:
    """The runs that tune and the runs that report, as far as the finished ones tell."""
    tuning: list[Key] = []
    best = {}
    for name, start in starts.items():
        losses: dict[int, float] = {}
        exponent: int | None = start
        while exponent is not None and (run := runs.get((name, exponent, seed))):
            losses[exponent] = run.loss
            exponent = next_exponent(losses, start, untrained=run.curve[0][2])
        if exponent is None:
            best[name] = min(losses, key=losses.__getitem__)
        tuning += [(name, tried, seed) for tried in (sorted(losses) if exponent is None else [exponent])]
    # The rivals take turns, so that a change in the machine's speed meets them all.
    return tuning, [(name, best[name], each) for each in seeds for name in best]


def next_exponent(losses: dict[int, float], start: int, untrained: float) -> int | None:
    """What to try after these final `losses`, or None if the best has a worse neighbour on both sides."""
    if not losses:
        return start
    best = min(losses.values())
    lowest = min(losses)
    if best > untrained and lowest > -_FARTHEST:  # all rates did harm, so their order means nothing
        return _farther(lowest, -1, start)
    # Rates that are too low to move the weights tie, and the search must cross that plateau.
    level = [exponent for exponent, loss in losses.items() if loss <= best + _ROUNDING * abs(best)]
    for edge, side in ((max(level), 1), (min(level), -1)):
        gaps = [abs(exponent - edge) for exponent in losses if (exponent - edge) * side > 0]
        if not gaps and edge * side < _FARTHEST:
            return _farther(edge, side, start)
        if gaps and min(gaps) > 1:
            return edge + side * (min(gaps) // 2)
    if (middle := (min(level) + max(level)) // 2) not in losses:  # a valley may lie between two ties
        return middle
    # Too high a rate gives erratic losses, among which one may lie below both neighbours by chance.
    check = min(level) - _LOOK_BELOW
    return check if -_FARTHEST <= check < lowest else None


def _farther(edge: int, side: int, start: int) -> int:
    """Twice as far from the start."""
    return max(-_FARTHEST, min(edge + side * max(1, abs(edge - start)), _FARTHEST))
