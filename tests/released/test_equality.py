"""Values that were equal in the release still are."""

from triolet import Logprob


def test_a_logprob_equals_one_that_is_built_with_no_rank():
    assert {Logprob(7, b"a", -1.0, rank=2)} == {Logprob(7, b"a", -1.0)}
