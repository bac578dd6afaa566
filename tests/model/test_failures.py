import dtpg
from dtpg.model.failures import decode_failure, encode_failure, is_retryable


class DeclinedError(dtpg.NonRetryableError):
    pass


def stored(error):
    return decode_failure(encode_failure(error))


def test_an_error_deep_in_a_large_group_keeps_its_meaning_and_its_text():
    declined = DeclinedError("card declined")
    declined.__cause__ = KeyError("limit")
    timeouts = [TimeoutError(f"slow {n}") for n in range(500)]
    group = ExceptionGroup("all", [*timeouts, ExceptionGroup("some", [OSError("disk"), declined])])
    details = stored(group)
    assert not is_retryable(group)
    assert not is_retryable(dtpg.TaskFailedError("", details))
    assert all(map(details.is_caused_by, (DeclinedError, "OSError", TimeoutError, ExceptionGroup)))
    assert all(text in details.message for text in ("card declined", "'limit'", "disk", "slow 0"))
    assert details.inner_failure.inner_failure.error_type == "builtins.KeyError"
    assert len(encode_failure(group)) < 5000


def test_a_group_of_passing_errors_is_retried():
    group = ExceptionGroup("all", [OSError(), TimeoutError()])
    assert is_retryable(group)
    assert is_retryable(dtpg.TaskFailedError("", stored(group)))


def test_notes_are_kept():
    error = ValueError("bad row")
    error.add_note("in orders.csv")
    details = stored(error)
    assert (details.message, details.properties) == ("bad row", {"notes": ["in orders.csv"]})
    assert "in orders.csv" in details.stack_trace


def test_an_error_without_text_is_described_by_its_type():
    assert stored(TimeoutError()).message == "TimeoutError"
