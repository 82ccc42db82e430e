"""The Trio side of a request's grammar: it answers the step thread's requests for token masks."""

import json
import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NoReturn

import numpy as np
import trio

from triolet.arithmetic import ceil_div
from triolet.model.runtime.interface import TokenMask
from triolet.server.common.errors import GenerationError, GrammarError
from triolet.server.engine.bridge import Bridge
from triolet.server.engine.lease import Lease
from triolet.server.engine.messages import MaskRequest, Masks
from triolet.server.engine.thinking_budget import ThinkingBudget
from triolet.server.text.grammar import compiler
from triolet.server.text.grammar.frames import MOST_FORCED
from triolet.server.text.grammar.process import GrammarProcess, GrammarRefused


class MaskServer:
    """Passes one request's `MaskRequest`s to its grammar process, and the masks back, which
    its thinking budget may narrow.

    A task of the engine's nursery, so that masks come whether or not anyone is reading.

    The block that admitted the request stops it, and waits until it is `done`.
    """

    def __init__(
        self,
        bridge: Bridge,
        grammars: compiler.GrammarCompiler,
        grammar: str | None,
        budget: ThinkingBudget | None,
        leases: Sequence[Lease],
    ) -> None:
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self._bridge = bridge
        self._grammars = grammars
        self._grammar = grammar
        self._budget = budget
        self._words = ceil_div(bridge.capacity.vocab_size, 32)
        self._leases = {lease.sequence_id: lease for lease in leases}
        self._matched: set[int] = set()
        # Bounded all the same: a sequence asks again only once it has had its answer.
        sender, self._requests = trio.open_memory_channel[MaskRequest](math.inf)
        for lease in leases:
            lease.mask_requests = sender

    async def run(self) -> None:
        try:
            with self.scope:
                first = await self._requests.receive()  # a request in the queue has no process
                if self._grammar is None:
                    await self._answer_alone(first)
                async with self._grammars.open_matcher(self._grammar) as matcher:
                    while True:
                        await self._answer(matcher, first)
                        first = await self._requests.receive()
        except GrammarRefused as error:
            cause = f"The grammar could not be followed to its end: {error}"
            self._bridge.abort(tuple(self._leases), GrammarError(cause))
        except Exception as error:  # it must not reach the engine's nursery
            cause = f"The grammar's masks could not be computed: {error}"
            self._bridge.abort(tuple(self._leases), GenerationError(cause))
        finally:
            self.done.set()

    async def _answer_alone(self, request: MaskRequest) -> NoReturn:
        """A thinking budget needs no process."""
        anything = np.full(self._words, -1, np.int32)
        while True:
            self._send(request, (anything,) * (len(request.drafts) + 1))
            request = await self._requests.receive()

    def _send(
        self, request: MaskRequest, masks: tuple[TokenMask, ...], forced: Sequence[list[int]] = ()
    ) -> None:
        if self._budget is not None:
            masks = self._budget.narrow(request, masks)
        self._bridge.send_masks(Masks(request.sequence_id, masks, forced))

    def _is_token(self, token: int) -> bool:
        """The tokenizer may have some that the model's embedding has no row for."""
        return 0 <= token < self._bridge.capacity.vocab_size

    async def _answer(self, matcher: GrammarProcess, first: MaskRequest) -> None:
        waiting = self._requests.statistics().current_buffer_used
        requests = [first, *(self._requests.receive_nowait() for _ in range(waiting))]
        # One that has ended since it asked is about to lose its matcher, and must not get another.
        requests = [
            each for each in requests if not self._leases[each.sequence_id].released.is_set()
        ]
        ended = [key for key in self._matched if self._leases[key].released.is_set()]
        self._matched.difference_update(ended)
        self._matched.update(request.sequence_id for request in requests)
        message = {"requests": requests, "ended": ended, "seconds": compiler.MOST_SECONDS}
        await matcher.send(json.dumps(message).encode())
        for request in requests:
            words = np.frombuffer(await matcher.receive(), np.int32)
            rows = words.reshape(len(request.drafts) + 1, -1)
            runs = rows[:, :MOST_FORCED].tolist()
            forced = [list(takewhile(self._is_token, run)) for run in runs]
            self._send(request, tuple(rows[:, MOST_FORCED:][:, : self._words]), forced)
