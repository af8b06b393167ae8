"""Run the contenders of one workload: once for agreement and memory, then in turns for time."""

import random
import time

import numpy as np
import torch

from benchmarks import memory

from . import agreement
from .contenders import NotApplicable, autograd
from .races import COMPILED, is_peer

ROUNDS = 13
FEWEST_TURNS = 3
SLOW_SECONDS, WARMED_SECONDS, VERY_SLOW_SECONDS = 0.25, 1.0, 2.0


def failure(error):
    status = "missing" if isinstance(error, ModuleNotFoundError) else "raises"
    message = next(iter(str(error).strip().splitlines()), "")
    return {"status": status, "detail": f"{type(error).__name__}: {message}"[:160]}


def audit(contender, work, digest=None, reference=None):
    """A warm call and its record. A contender that fails or disagrees has only the record."""
    try:
        call = contender(work.twin())
        for _ in range(call.warm_ups):
            call.before()
            call.run()
        call.before()
        call.release()
        result, peak = memory.peak_of(call.run, work.inputs.device, with_numpy=call.warm_ups > 0)
        result, record = call.read(result), {"status": "ok", "peak_bytes": call.peak_bytes or peak}
        if result is not None:
            record["result_bytes"] = sum(part.nbytes for part in agreement.as_tree(result).values())
        if reference is not None:
            record["error"] = agreement.error(digest(result), reference)
            if record["error"] > agreement.TOLERANCE:
                return None, {"status": "disagrees", "detail": f"relative error {record['error']:.2g}"}
        return call, record
    except NotApplicable:
        return None, None
    except Exception as error:
        return None, failure(error)


def seconds_of(call, device):
    wait = torch.get_device_module(device).synchronize
    call.before()
    wait()
    start = time.perf_counter()
    call.run()
    wait()
    return time.perf_counter() - start


def is_outrun(name, turns):
    """Time goes to the contenders that decide a verdict, not to peers that are well behind a rival."""
    if not turns[name] or not is_peer(name):
        return False
    rivals = [other for other in turns if is_peer(other) and (other in COMPILED) == (name in COMPILED)]
    best = {rival: min(map(min, turns[rival].values())) for rival in rivals}
    behind = best[name] / min(best.values())
    hopeless = behind > 3 and best[name] > SLOW_SECONDS
    return hopeless or (len(turns[name]) >= FEWEST_TURNS and (behind > 1.5 or best[name] > VERY_SLOW_SECONDS))


def take_turns(calls, budget, rounds, device):
    """Each call's times by round. Their order changes from round to round."""
    turns, shuffled = {name: {} for name in calls}, random.Random(0).sample
    for number in range(rounds):
        for name in shuffled(list(calls), len(calls)):
            if number and is_outrun(name, turns):
                continue
            if number and min(map(min, turns[name].values())) < WARMED_SECONDS:
                seconds_of(calls[name], device)  # the contender before has left its own heap and caches
            turn_ends = time.perf_counter() + budget / rounds
            times = turns[name][number] = [seconds_of(calls[name], device)]
            while time.perf_counter() < turn_ends:
                times.append(seconds_of(calls[name], device))
    return turns


def summary(turns, plain_turns):
    """Each turn is compared with the plain pass of its own round, so that a slow spell of the machine cancels."""
    passes = [np.median(times) / np.median(plain_turns[number]) for number, times in turns.items()]
    low, median, high = np.percentile(passes, [25, 50, 75])
    return {
        "seconds": np.median([np.median(times) for times in turns.values()]),
        "passes": median,
        "spread": (high - low) / median if len(passes) >= FEWEST_TURNS else None,
        "samples": sum(map(len, turns.values())),
    }


def measure(work, races, *, budget, rounds=ROUNDS, check=True):
    """Yield each race's name and its records by contender. With a budget of 0 nothing is timed."""
    plain, plain_record = audit(autograd.plain, work)
    if plain is None:
        raise RuntimeError(
            f"The plain pass fails, so nothing can be compared with it: {plain_record['detail']}"
        )
    for name, race in races.items():
        reference = None
        if check and race.reference:
            reference = race.digest(_result(race.reference(work)))
        calls, records = {"plain": plain}, {"plain": dict(plain_record)}
        for contender_name, contender in race.contenders.items():
            call, record = audit(contender, work, race.digest, reference)
            if record:
                records[contender_name] = record
            if call:
                calls[contender_name] = call
        if race.timed and budget and len(calls) > 1:
            turns = take_turns(calls, budget, rounds, work.inputs.device)
            for contender_name, times in turns.items():
                records[contender_name] |= summary(times, turns["plain"])
        yield name, records


def _result(call):
    return call.read(call.run())
