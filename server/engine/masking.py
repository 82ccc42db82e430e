"""The Trio side of a request's grammar: it answers the step thread's requests for token masks."""

import json
import math
from collections.abc import Sequence

import numpy as np
import trio

from triolet.arithmetic import ceil_div
from triolet.server.common.errors import GenerationError, GrammarError
from triolet.server.engine.bridge import Bridge
from triolet.server.engine.lease import Lease
from triolet.server.engine.messages import MaskRequest
from triolet.server.text.grammar import compiler
from triolet.server.text.grammar.process import GrammarProcess, GrammarRefused


class MaskServer:
    """Passes one request's `MaskRequest`s to its grammar process, and the masks back.

    A task of the engine's nursery, so that masks come whether or not anyone is reading.

    The block that admitted the request stops it, and waits until it is `done`.
    """

    def __init__(
        self,
        bridge: Bridge,
        grammars: compiler.GrammarCompiler,
        grammar: str,
        leases: Sequence[Lease],
    ) -> None:
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self._bridge = bridge
        self._grammars = grammars
        self._grammar = grammar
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
        words = ceil_div(self._bridge.capacity.vocab_size, 32)
        for sequence_id, _, drafts in requests:
            masks = np.frombuffer(await matcher.receive(), np.int32).reshape(len(drafts) + 1, -1)
            self._bridge.send_masks(sequence_id, tuple(masks[:, :words]))
