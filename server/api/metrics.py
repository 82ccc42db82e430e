"""Prometheus metrics, under vLLM's names. Only the event loop touches them, so nothing locks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from triolet.server.api.errors import Cause
from triolet.server.api.models import Models
from triolet.server.engine.core import EngineCore
from triolet.server.outlet import dropped_lines

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class Histogram:
    """Takes a step's several tokens in one call, which prometheus_client's does not."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float] = _SECONDS) -> None:
        self.name = name
        self.meaning = meaning
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.sum += value * times

    def buckets(self) -> list[tuple[str, float]]:
        labels = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(labels, accumulate(self._counts), strict=True))


class Metrics:
    """The counters and histograms of one model."""

    def __init__(self, core: EngineCore, prefix: str) -> None:
        self._core = core
        self._prefix = prefix
        self.ended: dict[Cause, int] = dict.fromkeys(get_args(Cause), 0)
        self.finished = {"stop": 0, "length": 0, "abort": 0}
        self.first_token = Histogram("time_to_first_token_seconds", "Arrival to first token.")
        self.between_tokens = Histogram("inter_token_latency_seconds", "One token to the next.")
        self.per_token = Histogram(
            "request_time_per_output_token_seconds", "A sequence's mean time between tokens."
        )
        self.latency = Histogram("e2e_request_latency_seconds", "Arrival to last token.")
        self.queue = Histogram("request_queue_time_seconds", "Admission to first step.")
        self.inference = Histogram("request_inference_time_seconds", "First step to last token.")
        self.prefill = Histogram("request_prefill_time_seconds", "First step to first token.")
        self.decode = Histogram("request_decode_time_seconds", "First token to last.")
        self.prompt_tokens = Histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.generated = Histogram("request_generation_tokens", "Tokens in a reply.", _TOKENS)
        self.max_tokens = Histogram("request_params_max_tokens", "A reply's limit.", _TOKENS)
        self.choices = Histogram("request_params_n", "Choices for each prompt.", _TOKENS[:7])

    def collect(self, dropped: int) -> Iterator[Metric]:
        now = self._core.statistics()
        cached = now.kv_blocks_cached / now.kv_blocks_total
        usage = max(
            now.kv_blocks_used / now.kv_blocks_total,
            now.window_blocks_used / max(1, now.window_blocks_total),
            now.states_used / max(1, now.states_total),
        )
        for name, meaning, value in (
            ("num_requests_running", "Sequences that hold KV blocks.", now.running),
            ("num_requests_prefilling", "Those of them still reading a prompt.", now.prefilling),
            ("num_requests_waiting", "Sequences in the queue.", now.waiting),
            ("kv_cache_usage_perc", "Share of the fullest pool in use, from 0 to 1.", usage),
            ("kv_cache_cached_perc", "Share that is free and holds a cached prefix.", cached),
        ):
            yield self._family(GaugeMetricFamily, name, meaning, [({}, value)])
        pool = {
            "block_size": str(self._core.capacity.limits.block_size),
            "num_gpu_blocks": str(now.kv_blocks_total),
        }
        yield self._family(GaugeMetricFamily, "cache_config_info", "The KV pool.", [(pool, 1)])
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens of started sequences.", now.prompt_tokens),
            ("generation_tokens", "Tokens generated.", now.generated_tokens),
            ("prefix_cache_queries", "Prompt tokens sought in the cache.", now.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", now.cached_prompt_tokens),
            ("num_preemptions", "Sequences sent back to the queue.", now.preemptions),
            ("spec_decode_num_draft_tokens", "Tokens guessed.", now.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Guesses kept.", now.accepted_draft_tokens),
            ("log_lines_dropped", "Lines that could not be written.", dropped),
        ):
            yield self._family(CounterMetricFamily, name, meaning, [({}, value)])
        for name, meaning, label, counts in (
            ("request_success", "Ended sequences.", "finished_reason", self.finished.items()),
            ("requests_ended", "Ended requests.", "cause", self.ended.items()),
        ):
            samples = [({label: key}, count) for key, count in counts]
            yield self._family(CounterMetricFamily, name, meaning, samples)
        labels = self._labels({})
        for each in vars(self).values():
            if isinstance(each, Histogram):
                family = HistogramMetricFamily(
                    self._prefix + each.name, each.meaning, labels=[*labels]
                )
                family.add_metric([*labels.values()], each.buckets(), each.sum)
                yield family

    def _labels(self, own: dict[str, str]) -> dict[str, str]:
        return {"model_name": self._core.name, "engine": "0"} | own

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        meaning: str,
        samples: Sequence[tuple[dict[str, str], float]],
    ) -> Metric:
        family = kind(self._prefix + name, meaning, labels=[*self._labels(samples[0][0])])
        for own, value in samples:
            family.add_metric([*self._labels(own).values()], value)
        return family


class ServerMetrics(Collector):
    """Every model's metrics, and the text of /metrics."""

    def __init__(self, models: Models, prefix: str) -> None:
        # The chat's default model is first, which is the one that the page shows.
        cores = dict.fromkeys([models.default("generate"), *models.cores])
        self.of = {core.base: Metrics(core.base, prefix) for core in cores}
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        first, *others = self.of.values()
        # The log is the process's, so a sum over the models must count its losses once.
        columns = first.collect(dropped_lines()), *(each.collect(0) for each in others)
        for family, *rest in zip(*columns, strict=True):
            family.samples += [sample for each in rest for sample in each.samples]
            yield family
