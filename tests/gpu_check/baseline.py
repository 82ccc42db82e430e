"""transformers' own continuous batching, on the requests that http_load.py sends.

What differs is in its favour: it pays for no HTTP and no text, and it has no repetition penalty.
"""

import gc
import json
import time
from contextlib import contextmanager
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.generation.configuration_utils import ContinuousBatchingConfig

from tests.gpu_check.models import device_of
from tests.gpu_check.monitor import open_monitor
from tests.gpu_check.report import REPORT
from tests.gpu_check.workload import SAMPLINGS, config_of, runs_of
from tests.support import load

PATIENCE = 30  # seconds without a token


def run(rehearsal):
    config = AutoConfig.for_model(**config_of(rehearsal))
    with torch.device(device_of(rehearsal)):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with open_monitor(rehearsal) as monitor:
        for kind in SAMPLINGS:
            with REPORT.case(kind) as about:
                measure(about, model, kind, monitor, rehearsal)
            gc.collect()  # the next manager sizes its cache by the memory that is free
            torch.cuda.empty_cache()
    return REPORT.figures


def measure(about, model, kind, monitor, rehearsal):
    with open_manager(model, SAMPLINGS[kind], rehearsal) as manager:
        about["attention"] = model.config._attn_implementation
        for name, _, flags in (each for each in runs_of(rehearsal) if each[1] == kind):
            with REPORT.case(name) as figures:
                figures |= Clients(manager, load.parse(["http://localhost", *flags])).run()
                figures |= monitor.figures(*figures.pop("window"))


@contextmanager
def open_manager(model, sampling, rehearsal):
    drawn = {"do_sample": True, "top_k": 0, "top_p": sampling.get("top_p")}
    drawn = drawn | {"temperature": sampling["temperature"]} if sampling["temperature"] else {}
    sizes = {"num_blocks": 64, "max_batch_tokens": 64} if rehearsal else {}
    with model.continuous_batching_context_manager(
        GenerationConfig(eos_token_id=-1, **drawn),
        continuous_batching_config=ContinuousBatchingConfig(**sizes),
    ) as manager:
        yield manager


class Clients:
    """Closed-loop clients. Tokens are counted as they come, since replies may take minutes."""

    def __init__(self, manager, options):
        self._manager, self._options = manager, options
        words = list(map(str, range(options.vocab_size)))
        self._requests = [load.requests_of(options, words, n) for n in range(options.clients)]
        self._open = {}  # by id: the client, the tokens it wants, and when it asked
        self._tokens = {}  # by id, of those that have any
        self._first_tokens = []  # when each was asked for, and how long it took

    def run(self):
        options, began = self._options, time.time()
        try:
            for client in range(options.clients):
                self._ask(client)
            while len(self._tokens) < options.clients or time.time() < began + options.warm_up:
                self._receive()
            start, before = time.time(), sum(self._tokens.values())
            while (end := time.time()) < start + options.seconds:
                self._receive()
        finally:
            for request_id in self._open:
                self._manager.cancel_request(request_id)
        waits = [wait for asked, wait in self._first_tokens if asked >= start]
        return {
            "requests": len(waits),
            "tokens_per_second": round((sum(self._tokens.values()) - before) / (end - start), 1),
            "first_token_ms": {"median": round(1000 * median(waits), 1)} if waits else None,
            "window": [start, end],
        }

    def _ask(self, client):
        body, tokens = next(self._requests[client])
        prompt, asked = json.loads(body)["prompt"], time.time()
        request_id = self._manager.add_request(prompt, max_new_tokens=tokens, streaming=True)
        assert request_id is not None, "the manager takes no more requests"
        self._open[request_id] = client, tokens, asked

    def _receive(self):
        output = self._manager.get_result(timeout=PATIENCE)
        assert output is not None, "the manager has stopped answering"
        if (request_id := output.request_id) not in self._open:
            return  # an earlier run's
        assert output.error is None, output.error
        client, tokens, asked = self._open[request_id]
        if request_id not in self._tokens:
            self._first_tokens.append((asked, time.time() - asked))
        self._tokens[request_id] = len(output.generated_tokens)
        if output.is_finished():
            assert self._tokens[request_id] == tokens, f"{self._tokens[request_id]} of {tokens}"
            del self._open[request_id]
            self._ask(client)
