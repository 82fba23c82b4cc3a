"""A background thread that dies is an error, and never a wait without end."""

import pytest

import rollstore as rs
from rollstore.storage.appender import Appender
from rollstore.write.pipeline import Pipeline


class Panic(BaseException):
    """What a panic in Rust raises is no `Exception` either."""


def panic(*_, **__):
    raise Panic("out of the blue")


@pytest.mark.parametrize(("owner", "method", "kept"), [(Pipeline, "_accept", 2), (Appender, "append", 1)])
def test_every_call_fails_once_a_thread_has_died(store, monkeypatch, owner, method, kept):
    writer = store.writer(flush_seconds=3600)
    writer.add({"action": [0]})
    writer.flush()
    works = getattr(owner, method)

    def dies_at_the_last(*arguments, **options):
        rows = arguments[1 if owner is Pipeline else 2]
        return panic() if "last" in rows[-1] else works(*arguments, **options)

    monkeypatch.setattr(owner, method, dies_at_the_last)
    writer.begin().step({"action": 3})
    writer.add({"action": [1]})
    writer.add({"action": [2]}, last=True)
    for call in (writer.flush, lambda: writer.add({"action": [4]}), writer.close):
        with pytest.raises(rs.StorageError, match=r"has died of Panic\('out of the blue"):
            call()
    writer.close()
    assert len(store) == kept


def test_episodes_are_still_stored_once_tidying_has_died(store, monkeypatch):
    monkeypatch.setattr(Appender, "tidy", panic)
    with store.writer() as writer:
        with pytest.raises(rs.StorageError, match="has died"):
            while True:
                writer.add({"action": [0]})
                writer.flush()
        last = writer.add({"action": [1]})
    assert store.episode(last)["action"].tolist() == [1]
