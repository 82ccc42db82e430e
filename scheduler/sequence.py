"""One sequence's state. Token history is the truth; KV can be dropped and computed again."""

import hashlib
from array import array

from triolet.scheduler.batch import Job
from triolet.scheduler.drafts import Drafter


class Sequence:
    """`computed <= launched <= known`, apart from drafts: each count chases the next."""

    def __init__(self, job: Job, block_size: int) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.max_length = len(job.prompt) + job.max_tokens
        self.known = len(self.tokens)  # also counts a token that is still on the device
        self.launched = 0
        self.computed = 0
        self.blocks: tuple[int, ...] = ()  # replaced, never edited, so that spans can share it
        # The first prompt position whose logits are still owed.
        self.scored = 0 if job.score_prompt else len(job.prompt) - 1
        self.cached_tokens = 0
        self.started = False
        self.admitted_at = 0  # rows of earlier batches belong to blocks that it has lost
        self.drafter = Drafter()
        self._block_size = block_size
        self._digests: list[bytes] = []

    @property
    def first_logit(self) -> int:
        """The first position whose logits are wanted; no cache hit may skip it."""
        return self.scored if self.scored < len(self.job.prompt) - 1 else self.known - 1

    def digest(self, index: int) -> bytes:
        """Names full block `index` by the salt and every token up to the block's end."""
        digests, size = self._digests, self._block_size
        while len(digests) <= index:
            start = len(digests) * size
            parent = digests[-1] if digests else self._root()
            content = array("q", self.tokens[start : start + size]).tobytes()
            digests.append(hashlib.sha256(parent + content).digest())
        return digests[index]

    def _root(self) -> bytes:
        # The label keeps a salt from spelling some other chain's link.
        return hashlib.blake2s(self.job.cache_salt.encode(), person=b"salt").digest()
