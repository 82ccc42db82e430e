"""One sequence's state. Token history is the truth; KV can be dropped and computed again."""

from collections import abc

import attrs

from triolet.scheduler.batch import DEAD_END, Ending, Job
from triolet.scheduler.hashing import block_digests, root_digest


@attrs.define(eq=False)
class SequenceGroup:
    """The sequences of one request: each choice of each of its prompts."""

    priority: int
    ticket: int  # its place among the waiting groups of that priority
    adapter: int | None = None
    running: dict[int, "Sequence"] = attrs.Factory(dict)  # oldest admission first
    queue: list[int] = attrs.Factory(list)  # a heap of ids that wait, or did until they left
    waiting: int = 0
    served_at: int = 0  # for an encoder: the latest batch that had a text of it


class Sequence:
    """One choice of one prompt: its tokens, its KV blocks, and how far it has got.

    `known` counts its tokens, `launched` those that were put in a step, and `computed` those whose
    step has ended. Apart from drafts, `computed <= launched <= known`: each chases the next.
    """

    def __init__(self, sequence_id: int, job: Job, group: SequenceGroup, block_size: int) -> None:
        self.id = sequence_id
        self.job = job
        self.group = group
        self.last_choice: Sequence | None = None  # of its prompt, if that is another
        self.tokens: list[int] = []  # filled when it starts: thousands may arrive in one request
        self.prompt_length = len(job.prompt)
        self.max_length = len(job.prompt) + job.max_tokens
        self.known = len(job.prompt)  # also counts a token that is still on the device
        self.launched = 0
        self.computed = 0
        self.blocks: tuple[int, ...] = ()  # replaced, never edited, so that spans can share it
        # The first prompt position whose logits are still owed.
        self.scored = 0 if job.score_prompt else len(job.prompt) - 1
        self.cached_tokens = 0
        # In blocks: where its latest hit ended, and where later sequences' hits are likely to.
        self.resumed_at = 0
        self.resume_points: set[int] = set()
        self.followed_to = 0  # the last of those for which another sequence has waited
        self.admitted_at = 0  # rows of earlier batches belong to blocks that it has lost
        self.scheduled_at = 0  # the latest batch that had rows of it
        self.paused = False
        self.paused_at = 0  # the latest batch whose draw for it does not count
        self.paused_for = 0  # the position of that draw
        self._block_size = block_size
        self._digests: list[bytes] = []  # of the blocks after those that the job has named

    @property
    def first_logit(self) -> int:
        """The first position whose logits are wanted; no cache hit may skip it."""
        return self.scored if self.scored < self.prompt_length - 1 else self.known - 1

    @property
    def has_choices_to_come(self) -> bool:
        last = self.last_choice
        return last is not None and not last.admitted_at and self.group.waiting > 0

    @property
    def at_block_boundary(self) -> bool:
        """Whether its blocks are all full and computed, so that a cached one could follow them."""
        return self.launched == self.computed == len(self.blocks) * self._block_size

    @property
    def rows_wanted(self) -> int:
        """0 if it is paused, or if a step in flight has all that is left to do."""
        if self.paused or (self.known >= self.max_length and self.known > len(self.tokens)):
            return 0
        return self.known - self.launched

    def extend(self, drawn: abc.Sequence[int], run: tuple[int, ...]) -> tuple[int, Ending | None]:
        """Append a step's draws for as long as each follows a right guess. `run` is the step's
        tokens, which end with the guesses. Returns how many were appended, and the ending."""
        tokens, count = self.tokens, 0
        if not self.job.max_tokens:
            return 0, "length"
        for token in drawn:
            if count and tokens[-1] != run[count]:
                break
            if token < 0:
                return count, "dead end" if token == DEAD_END else "error"
            tokens.append(token)
            count += 1
            if token in self.job.stop_ids:
                return count, "stop"
            if len(tokens) == self.max_length:
                return count, "length"
        return count, None

    def digest(self, index: int) -> bytes:
        """Names full block `index` by the salt, the adapter, and every token and image so far."""
        given, own, size = self.job.digests, self._digests, self._block_size
        if index < len(given):
            return given[index]
        if index >= (named := len(given) + len(own)):
            job = self.job
            parent = self.digest(named - 1) if named else root_digest(job.cache_salt, job.adapter)
            tokens = self.tokens[named * size : (index + 1) * size]
            own += block_digests(parent, tokens, size, job.tiles, named * size)
        return own[index - len(given)]
