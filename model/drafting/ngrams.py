"""Guesses a sequence's next tokens from its own history."""

MATCHES = (2, 3, 4, 6, 9, 12, 20)


class Ngrams:
    """Finds where the latest tokens occurred before, and proposes what followed them there."""

    def __init__(self) -> None:
        # One character per token, so that str.rfind does the searching.
        self._history = ""

    def propose(self, tokens: list[int], limit: int) -> list[tuple[int, float]]:
        """Each guess, with its chance of being right if those before it are."""
        self._history += "".join(map(chr, tokens[len(self._history) :]))
        history, length = self._history, len(tokens)
        matched, follows = 0, 0
        for size in MATCHES:
            found = history.rfind(history[-size:], 0, length - 1)
            if found < 0:
                break
            matched, follows = size, found + size
        # The longer a match has become, the likelier it is to go on.
        return [
            (tokens[follows + index % (length - follows)], 1 - 2.8 / (matched + index + 2))
            for index in range(limit if matched else 0)
        ]
