"""Searches for a kernel's best setting, one field at a time, within a time limit."""

import itertools
import time
from collections.abc import Callable

import attrs
import torch

from tests.gpu_check import timings
from triolet.model.errors import one_line

SECONDS = 150
REPEATS = 20 if timings.HAS_GPU else 1
TOLERANCE = 0.02  # of the default's result; a setting that is further off is wrong, however fast
NOISE = 0.02  # a smaller gain does not move the search
COLD_BYTES = 2**28  # several times any L2 cache


@attrs.frozen(kw_only=True)
class Trial:
    default: object  # a frozen attrs value
    choices: dict[str, tuple]  # for some of its fields
    run: Callable  # given a setting and the index of a copy of the inputs, it fills `out`
    copies: int
    out: torch.Tensor
    peers: dict[str, Callable]  # other ways to do the same, given that index
    read_bytes: int
    flops: float


def copies_for(size):
    """Enough copies of inputs of this size that a run finds none of them in the L2 cache."""
    return min(REPEATS, -(-COLD_BYTES // size))


def microseconds(run, copies):
    turns = itertools.cycle(range(copies))
    return round(1e6 * timings.seconds(lambda: run(next(turns)), REPEATS), 2)


def attempt(measure):
    try:
        return {"us": measure()}
    except Exception as error:  # such as a tile that needs too much shared memory
        return {"error": one_line(error)[-200:]}


def sweep(trial, deadline):
    """The default and the peers are always timed, and other settings until the deadline."""
    trial.run(trial.default, 0)
    expected = trial.out.float().clone()

    def measure(setting):
        trial.out.fill_(torch.nan)
        trial.run(setting, 0)
        if not (error := float((trial.out - expected).norm() / expected.norm())) <= TOLERANCE:
            raise ValueError(f"its result differs from the default's by {error:.1%}")
        return microseconds(lambda index: trial.run(setting, index), trial.copies)

    best, tried = trial.default, {trial.default: {"us": measure(trial.default)}}
    peers = {
        name: attempt(lambda peer=peer: microseconds(peer, trial.copies))
        for name, peer in trial.peers.items()
    }
    changes = [(field, value) for field, values in trial.choices.items() for value in values]
    finished = True
    for field, value in changes:
        if (setting := attrs.evolve(best, **{field: value})) in tried:
            continue
        if time.monotonic() > deadline:
            finished = False
            break
        tried[setting] = attempt(lambda setting=setting: measure(setting))
        if tried[setting].get("us", float("inf")) < (1 - NOISE) * tried[best]["us"]:
            best = setting

    limit = 1e6 * timings.roofline(trial.read_bytes, trial.flops)

    def figures(setting):
        result = {"setting": attrs.asdict(setting), **tried[setting]}
        return result | ({"of_roofline": round(limit / result["us"], 3)} if "us" in result else {})

    return {
        "default": figures(trial.default),
        "best": figures(best),
        "peers": peers,
        "roofline_us": round(limit, 2),
        "finished": finished,
        "tried": list(map(figures, tried)),
    }


def sweep_all(cases):
    """`cases` make trials, by name. Each gets an equal share of the time that is left."""
    end, results = time.monotonic() + SECONDS, {}
    limits = {"bytes_per_second": timings.read_bandwidth(), "flops": timings.dense_flops()}
    for index, (name, make) in enumerate(cases.items()):
        if (now := time.monotonic()) > end:
            results[name] = {"error": "no time was left"}
            continue
        try:
            results[name] = sweep(make(), now + (end - now) / (len(cases) - index))
        except Exception as error:
            results[name] = {"error": one_line(error)[-200:]}
    return {"card": attrs.asdict(timings.kernels().card), **limits, "cases": results}
