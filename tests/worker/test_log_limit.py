"""A lasting trouble is logged once a minute."""

from types import SimpleNamespace

from dtpg.worker import log_limit


def test_each_subject_is_logged_at_once_and_then_once_a_minute(monkeypatch):
    limit = log_limit.LogLimit()

    def allows(subject, now):
        monkeypatch.setattr(log_limit, "time", SimpleNamespace(monotonic=lambda: now))
        return limit.allows(subject)

    asked = [("a", 0), ("b", 30), ("a", 59), ("a", 60), ("b", 60), ("b", 90), ("a", 90)]
    assert [one for one in asked if allows(*one)] == [("a", 0), ("b", 30), ("a", 60), ("b", 90)]
