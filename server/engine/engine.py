"""The embedding API."""

import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Literal, TypeVar, overload

import attrs
import numpy as np
import trio

from triolet.model.errors import LoadError
from triolet.model.runtime.interface import Sharing, Vectors
from triolet.scheduler.batch import Statistics
from triolet.server.common.errors import RequestError, invalid
from triolet.server.common.output import Reply, fold
from triolet.server.common.sampling import Sampling, is_integer
from triolet.server.engine import arguments
from triolet.server.engine.admission import Admission, GenerationBlock
from triolet.server.engine.core import EngineCore, open_core
from triolet.server.engine.generation import Generation
from triolet.server.engine.keywords import model_and
from triolet.server.engine.many import Many, Window
from triolet.server.engine.opening import ModelFiles, read_model
from triolet.server.engine.options import EngineOptions
from triolet.server.engine.pooling import PoolingInputs, Ranked, rank
from triolet.server.engine.progress import Progress, reporting
from triolet.server.engine.ranks import Ranks, join_group
from triolet.server.engine.request import MAX_CHOICES, Inputs
from triolet.server.text.pooled_texts import Text, Texts
from triolet.server.text.prompts import SPARE_CHARACTERS, Prompt, check_ids

logger = logging.getLogger("triolet.engine")

FEW_VECTORS = 64  # more would hold up the event loop

NEEDS_TRIO = (
    "triolet.open_engine runs under Trio. Under asyncio, use triolet.aio.open_engine; "
    "with no event loop, or in a notebook, use triolet.blocking.open_engine."
)
TOO_LONG_TO_TOKENIZE = (
    f"tokenize takes at most {SPARE_CHARACTERS} characters and as many tokens, or "
    f"{SPARE_CHARACTERS // 32} messages, unless the context could hold more. Give it a part."
)

T = TypeVar("T")


class Engine:
    """A loaded model. Get one from `open_engine`, and share it among any number of tasks."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._window = Window(core.capacity.limits.max_num_seqs, core.most_sequences)

    @property
    def model_name(self) -> str:
        return self._core.name

    @property
    def model_names(self) -> tuple[str, ...]:
        """What `model` may be: the model's names, and those of its LoRA adapters."""
        return tuple(self._core.variants)

    @property
    def max_model_len(self) -> int:
        return self._core.capacity.max_model_len

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, model: str | None = None
    ) -> AbstractAsyncContextManager[Generation]:
        """Stream a reply to text, token ids or chat messages.

        `model` chooses a LoRA adapter by its name.

        However the `async with` block is left, the sequence and its KV blocks have been released
        when it is. Entering raises `RequestError`, `OverloadedError` or `EngineError`.
        """

        async def prepare() -> Admission:
            core, settings = self._variant(model), arguments.one_sampling(sampling)
            request = await core.prepare(lambda: Inputs([arguments.one_prompt(prompt)], settings))
            return core.admit(request, packed=False)

        return GenerationBlock(prepare)

    def _variant(self, model: str | None) -> EngineCore:
        if model is not None and model not in self.model_names:
            problem = f"is {model!r:.200}; this engine has {', '.join(self.model_names)}"
            raise RequestError(f"model {problem}.", "model", "model_not_found")
        return self._core if model is None else self._core.variants[model]

    async def complete(
        self, prompt: Prompt, sampling: Sampling | None = None, *, model: str | None = None
    ) -> Reply:
        """The whole reply at once."""
        async with self.generate(prompt, sampling, model=model) as generation:
            return fold([chunk async for chunk in generation])

    @overload
    async def complete_many(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        n: int = 1,
        model: str | None = None,
        progress: Progress = False,
        return_exceptions: Literal[False] = False,
    ) -> list[Reply]: ...

    @overload
    async def complete_many(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        n: int = 1,
        model: str | None = None,
        progress: Progress = False,
        return_exceptions: bool,
    ) -> list[Reply | Exception]: ...

    async def complete_many(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        n: int = 1,
        model: str | None = None,
        progress: Progress = False,
        return_exceptions: bool = False,
    ) -> Sequence[Reply | Exception]:
        """`n` replies to each of any number of prompts. Reply `i` answers prompt `i // n`.

        `sampling` is one for all, or one for each. `progress` is True for a bar, or a function that
        takes (done, total). A prompt that fails ends the call, unless `return_exceptions` puts its
        error in its replies' place. However the call ends, all that it held has been released.
        """
        core, listed = self._variant(model), arguments.many_prompts(prompts)
        core.require("generate")
        if not is_integer(n, 1, MAX_CHOICES):
            raise invalid("n", f"must be from 1 to {MAX_CHOICES}")
        samplings = arguments.each_sampling(sampling, len(listed))
        with reporting(progress) as report:
            many = Many(core, self._window, n, report, return_exceptions)
            return await many.run(listed, samplings)

    async def tokenize(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that the model would get for a text or a chat, even if they are too many."""
        core = self._core

        def work() -> list[int]:
            given = arguments.one_prompt(prompt, "call tokenize on each")
            given = given if add_special_tokens else arguments.without_special_tokens(given)
            try:
                encoded = core.encoder.tokenize(given, self.max_model_len, SPARE_CHARACTERS)
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                raise RequestError(TOO_LONG_TO_TOKENIZE, error.param, error.code) from None
            check_ids(encoded.tokens, core.capacity.vocab_size, encoded.param)
            return list(encoded.tokens)

        return await core.off_loop(work)

    async def detokenize(
        self, token_ids: Iterable[int], *, skip_special_tokens: bool = False
    ) -> str:
        """The text that the ids stand for."""
        backend = self._core.encoder.need_backend("token_ids")

        def work() -> str:
            ids = arguments.listed_ids(token_ids)
            check_ids(ids, self._core.capacity.vocab_size, "token_ids")
            return str(backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0])

        return await self._core.off_loop(work)

    async def embed(
        self,
        texts: str | Sequence[Text],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool | None = None,
    ) -> Vectors:
        """A float32 vector for one text, or an array with a row for each text or list of ids.

        `dimensions` keeps the first so many. `prompt_name` is one of the model's prompts, such as
        "query". A text that is too long raises `RequestError`, unless `truncate` is true.
        However the call ends, all that it held has been released by then.
        """
        self._core.require("embed")
        pooler = self._core.pooler
        pooler.check_dimensions(dimensions)
        given = Texts(
            texts=[texts] if isinstance(texts, str) else list(texts),
            param="texts",
            prompt=pooler.prompt(prompt_name),
            truncate=pooler.truncates(truncate),
        )
        rows = await self._pool(given, partial(pooler.embedding, dimensions=dimensions))
        width = dimensions or self._core.capacity.vector_size
        return rows[0] if isinstance(texts, str) else np.array(rows, np.float32).reshape(-1, width)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
    ) -> list[Ranked]:
        """Each document's index and score, the best first. `truncate` is as for `embed`."""
        self._core.require("rerank")
        pooler = self._core.pooler
        if top_n is not None and not is_integer(top_n, 1):
            raise invalid("top_n", "must be 1 or more")
        if not isinstance(query, str):
            raise invalid("query", "must be a string")
        if isinstance(documents, str):
            raise invalid("documents", "must be a list of strings")
        given = Texts(
            texts=list(documents),
            param="documents",
            queries=[query],
            prompt=pooler.prompt(None),
            truncate=pooler.truncates(truncate),
        )
        return rank(await self._pool(given, lambda logits: pooler.probabilities(logits)[0]), top_n)

    async def _pool(self, texts: Texts, finish: Callable[[Vectors], T]) -> list[T]:
        core = self._core
        if not texts.texts:
            await trio.lowlevel.checkpoint()
            return []
        async with core.admit(await core.prepare(lambda: PoolingInputs(texts))) as admission:
            vectors = await admission.vectors()
        if len(vectors) <= FEW_VECTORS:
            return list(map(finish, vectors))
        return await core.off_loop(lambda: list(map(finish, vectors)))

    def statistics(self) -> Statistics:
        return self._core.statistics()


def core_of(engine: Engine) -> EngineCore:
    """For the HTTP API, which admits several sequences at once."""
    return engine._core


@model_and(EngineOptions)
@asynccontextmanager
async def open_engine(model: str | os.PathLike[str], **options: Any) -> AsyncIterator[Engine]:
    """Load a model from a folder or the Hugging Face hub, and run it for the length of the block.

    The keywords are the engine flags of `triolet serve`. A model that cannot be opened raises
    `LoadError`. If the engine dies, the block is cancelled and `EngineError` is raised from it.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(NEEDS_TRIO)
    name, settings = os.fspath(model), EngineOptions(**options)
    async with _open(name, settings, await _read(name, settings)) as engine:
        yield engine


@asynccontextmanager
async def open_engines(models: Sequence[tuple[str, EngineOptions]]) -> AsyncIterator[list[Engine]]:
    """Several that share the memory. All are fetched and checked before any is loaded."""
    files = [await _read(*model) for model in models]
    for name, count in Counter(name for each in files for name in each.names).items():
        if count > 1:  # an adapter that is given as a model brings its base
            raise LoadError(f"{name} would be served twice; give it once, with --lora-modules")
    to_come = [index for index, each in enumerate(files) if not each.is_encoder]
    pools, engines = len(to_come), {}
    async with AsyncExitStack() as stack:
        # Encoders first: they take only what they need, and the KV pools get the rest.
        for index in sorted(range(len(models)), key=to_come.__contains__):
            own = files[index]
            if len(models) > 1:
                logger.info("Loading %s", models[index][0])
            if len(models) > 1 and index in to_come:
                to_come.remove(index)
                later = sum(files[each].weight_bytes for each in to_come)
                sharing = Sharing(pools, 1 + len(to_come), later)
                own = attrs.evolve(own, open_runner=partial(own.open_runner, sharing=sharing))
            engines[index] = await stack.enter_async_context(_open(*models[index], own))
        yield [engines[index] for index in sorted(engines)]


async def _read(name: str, settings: EngineOptions) -> ModelFiles:
    # Importing and downloading cannot be interrupted, and hold nothing that needs releasing.
    return await trio.to_thread.run_sync(read_model, name, settings, abandon_on_cancel=True)


@asynccontextmanager
async def _open(name: str, settings: EngineOptions, files: ModelFiles) -> AsyncIterator[Engine]:
    with join_group(settings.tensor_parallel_size) as member:
        ranks = Ranks(files.path, files.options, member)
        open_runner = partial(ranks.open_runner, files.open_runner)
        async with open_core(
            files.name,
            open_runner,
            files.encoder,
            files.defaults,
            files.options,
            ranks.run,
            files.texts,
            files.tiler,
        ) as core:
            for names, adapter in files.adapters.items():
                core.with_adapter(names, adapter)
            yield Engine(core.variants[settings.names_of(name)[0]])
