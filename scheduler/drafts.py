"""Guesses a sequence's next tokens from its own history."""

SHORTEST_MATCH = 2
LONGEST_DRAFT = 11


class Drafter:
    """Finds where the latest tokens occurred before, and proposes what followed them there."""

    def __init__(self) -> None:
        # One character per token, so that str.rfind does the searching.
        self._history = ""

    def propose(self, tokens: list[int], limit: int) -> tuple[int, ...]:
        self._history += "".join(map(chr, tokens[len(self._history) :]))
        history, length = self._history, len(tokens)
        matched, follows = 0, 0
        for size in (SHORTEST_MATCH, 3, 4, 6, 9, 12):
            found = history.rfind(history[-size:], 0, length - 1)
            if found < 0:
                break
            matched, follows = size, found + size
        # A longer match is likelier to go on, so it earns a longer draft.
        count = min(matched - 1, limit, LONGEST_DRAFT)
        period = length - follows
        return tuple(tokens[follows + index % period] for index in range(count))
