"""Runs workloads on several servers in turn."""

import random
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import attrs
from tqdm import tqdm

from triolet.server.bench.results import Result, summarise
from triolet.server.bench.rounds import BenchedServer, Round
from triolet.server.bench.workloads import WARM_UPS, Workload, draw_calls
from triolet.server.client import ClientError, first_model, model_cards


@attrs.frozen(kw_only=True)
class Comparison:
    urls: Mapping[str, str]  # by the server's name
    workloads: Sequence[Workload]
    rounds: int
    vocab_size: int
    abort_rate: float = 0.0
    model: str | None = None
    api_key: str | None = None
    sampling: Mapping[str, Any] = attrs.Factory(dict)

    async def run(self) -> list[Result]:
        generator = random.Random()  # unseeded: a second run must not find its prompts cached
        measured: dict[tuple[Workload, str], list[Round]] = {}
        targets = {}
        for name, task in product(self.urls, dict.fromkeys(each.task for each in self.workloads)):
            url = self.urls[name].rstrip("/").removesuffix("/v1")
            model = self.model or await first_model(url, self.api_key, task)
            target = BenchedServer(
                url, model, self.api_key, await self._adapters(url), self.sampling
            )
            targets[name, task] = target
            await target.run(draw_calls(WARM_UPS[task], generator, self.vocab_size, 0), clients=2)
        # The servers alternate, so that a machine whose speed drifts favours none of them.
        turns = list(product(self.workloads, range(self.rounds), self.urls))
        seed = generator.getrandbits(64)
        with tqdm(turns, unit="round", disable=None, leave=False) as bar:
            for workload, number, name in bar:
                # All get the same lengths and arrivals, but not the same ids: two may share a
                # prefix cache, as a server and a proxy for it do.
                shapes = random.Random(seed + number)
                calls = draw_calls(workload, shapes, self.vocab_size, self.abort_rate, generator)
                one = await targets[name, workload.task].run(calls, workload.clients)
                measured.setdefault((workload, name), []).append(one)
        return [summarise(name, workload, rounds) for (workload, name), rounds in measured.items()]

    async def _adapters(self, url: str) -> list[str]:
        if not (needed := max(workload.adapters for workload in self.workloads)):
            return []
        names = [card["id"] for card in await model_cards(url, self.api_key) if card.get("parent")]
        if len(names) < needed:
            raise ClientError(f"{url} lists {len(names)} adapters, and a workload needs {needed}")
        return names
