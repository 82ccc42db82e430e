"""Fills the rows that the scheduler has reserved, with the guesses that are worth their time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from triolet.model.drafting.draft_model import DraftModel
from triolet.model.drafting.guesses import Guesses
from triolet.model.drafting.pricing import Pricing
from triolet.model.drafting.step_times import StepTimes
from triolet.model.runtime.interface import Runner, SamplerSettings
from triolet.scheduler.batch import Batch, Span

FORCED_CHANCE = 0.97  # the model may still spell a grammar's text with other tokens
USUAL_CHANCE = 0.7  # of a draft model's guess, before it is made
LEAST_REMAINING = 64  # tokens that a reply is expected to go on for; or as many as it has
# Where steps overlap, drafts are tried in so many steps of every so many, until some are used.
TRIAL_STEPS, TRIAL_PERIOD = 6, 64


def _claimed(probability: float) -> float:
    """The chance that a draft model's guess is right, by the probability that it gave it."""
    return 0.14 + 0.85 * probability  # fitted to SmolLM2-135M drafting for the 1.7B model


class Candidate(NamedTuple):
    """A sequence that has rows reserved."""

    span: Span
    tokens: list[int]
    settings: SamplerSettings
    forced: Sequence[int] = ()  # what its grammar says must come next

    @property
    def has_replied(self) -> bool:
        return len(self.tokens) > self.settings.prompt_length


class Drafter:
    """A guess comes from a grammar, the sequence's own history, or a draft model, in that order.

    No guess can change a reply, so all that is decided here is speed.
    """

    def __init__(self, runner: Runner) -> None:
        capacity, self._model = runner.capacity, None
        self._most_rows, self._overlaps = capacity.limits.max_draft_rows, capacity.overlaps
        if runner.draft is not None:
            self._model = DraftModel(runner.draft, capacity.vocab_size, self._most_rows / 2)
        self._guesses: dict[int, Guesses] = {}
        self._times = StepTimes()
        self._speed_up = 1.0  # of recent steps, over steps with no drafts
        self._idle_steps = 0

    @property
    def has_model(self) -> bool:
        return self._model is not None

    @property
    def wants_rows(self) -> bool:
        """A guess follows the latest token, so a step that may have one cannot overlap another."""
        return not self._overlaps or self._idle_steps % TRIAL_PERIOD < TRIAL_STEPS

    def wants_commit(self, batch: Batch) -> bool:
        """Whether the step after this one should wait for its tokens."""
        return bool(batch.reserved) or (self.wants_rows and len(batch) < self._most_rows)

    def release(self, sequence_id: int) -> None:
        self._guesses.pop(sequence_id, None)

    def observe(self, batch: Batch, seconds: float) -> None:
        if batch.reserved and not batch.tile_steps:
            self._times.add(batch.rows, seconds)

    def fill(self, batch: Batch, candidates: Sequence[Candidate]) -> Batch:
        """Call this for every step, with those of its sequences that have rows reserved."""
        self._idle_steps += 1
        if self._model is not None:
            self._model.begin_step(batch)
        own = [self._free_guesses(each, batch.reserved) for each in candidates]
        has_any = any(self._model or guesses.tokens for guesses in own)
        if not (has_any and (times := self._times.from_rows(batch.rows, batch.spare_rows))):
            return batch
        plain_rate = batch.rows / times[0]
        pricing, spent = Pricing(times, plain_rate * self._speed_up), 0.0
        if self._model is not None:
            spent = self._run_model(self._model, batch, candidates, own, pricing)
        choice = pricing.choose([guesses.chances() for guesses in own])
        speed_up = (batch.rows + choice.tokens) / (choice.seconds + spent) / plain_rate
        self._speed_up += (max(1, speed_up) - self._speed_up) / 8
        if not choice.tokens:
            return batch
        self._idle_steps = 0
        chosen = zip(candidates, own, choice.counts, strict=True)
        return batch.with_drafts({c.span.sequence_id: g.tokens[:count] for c, g, count in chosen})

    def _free_guesses(self, candidate: Candidate, reserved: Mapping[int, int]) -> Guesses:
        span, tokens, settings, forced = candidate
        if (guesses := self._guesses.get(key := span.sequence_id)) is None:
            settings = self._model.settings_for(settings) if self._model else settings
            guesses = self._guesses[key] = Guesses(settings)
        guesses.begin_step(tokens)
        if forced:
            guesses.replace("grammar", [(t, FORCED_CHANCE) for t in forced[: reserved[key]]])
        else:
            guesses.replace("ngrams", guesses.ngrams.propose(tokens, reserved[key]))
        return guesses

    def _run_model(
        self,
        model: DraftModel,
        batch: Batch,
        candidates: Sequence[Candidate],
        own: Sequence[Guesses],
        pricing: Pricing,
    ) -> float:
        """Pass after pass, while another should gain more than it takes. Returns their time."""
        passes, active = 0, [index for index, each in enumerate(candidates) if each.has_replied]
        while True:
            now = [guesses.chances() for guesses in own]
            hoped, wanted = list(now), []
            for index in active:
                span = candidates[index].span
                chances = own[index].chances_after_a_pass(USUAL_CHANCE)
                fits = passes < min(batch.reserved[span.sequence_id], model.context - span.end)
                if fits and (passes or chances > now[index][:1]):
                    hoped[index] = chances
                    wanted.append(index)
            choice = pricing.choose(hoped)
            wanted = [index for index in wanted if choice.counts[index] > passes]
            gain = choice.gain - pricing.choose(now).gain - pricing.per_second * model.pass_seconds
            if not wanted or gain <= 0:
                return passes * model.pass_seconds
            if passes:
                spans = {i: _next_span(model, candidates[i].span, own[i].tokens) for i in wanted}
            else:
                seconds = gain / len(wanted) / pricing.per_second
                spans = self._first_spans(model, batch, candidates, wanted, seconds, pricing)
            if not spans:
                return 0.0
            passes, active, self._idle_steps = passes + 1, [], 0
            guessed = model.run(list(spans.values()), [own[index].settings for index in spans])
            guessing = (index for index, span in spans.items() if span.logit_rows)
            for index, guess in zip(guessing, guessed, strict=True):
                if passes == 1:
                    own[index].replace("model", ())
                if guess is None:
                    own[index].add_failure(USUAL_CHANCE)
                else:
                    own[index].append(guess[0], _claimed(guess[1]))
                    active.append(index)

    def _first_spans(
        self,
        model: DraftModel,
        batch: Batch,
        candidates: Sequence[Candidate],
        wanted: Sequence[int],
        saved_by_a_step: float,
        pricing: Pricing,
    ) -> dict[int, Span]:
        """The draft model first reads what it has missed of a sequence, if the rest of the reply
        should repay that. It may take many steps, since it comes out of their budgets."""
        row_seconds = pricing.times[0] / max(batch.rows, self._most_rows / 2)
        spans, rows_left = {}, model.most_rows
        seconds = min(batch.spare_cost, rows_left) * row_seconds
        for index in wanted:
            served, tokens, settings, _ = candidates[index]
            missing = len(tokens) - (start := model.first_missing(served))
            remaining = max(LEAST_REMAINING, len(tokens) - settings.prompt_length)
            is_repaid = model.seconds_for(start, missing) <= saved_by_a_step * remaining
            if is_repaid and rows_left and seconds > 0:
                rows = min(missing, rows_left, model.rows_within(seconds, start))
                run = tokens[start : start + rows]
                spans[index] = model.span_of(served, start, run, guesses=rows == missing)
                model.mark_filled(spans[index])
                seconds, rows_left = seconds - model.seconds_for(start, rows), rows_left - rows
        return spans


def _next_span(model: DraftModel, served: Span, guesses: Sequence[int]) -> Span:
    return model.span_of(served, served.start + len(guesses), guesses[-1:], guesses=True)
