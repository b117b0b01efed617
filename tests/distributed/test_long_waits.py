"""What a rank says when it waits long, or cannot go on. Stand-ins play the other rank."""

from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
from torch import distributed

from stoker.distributed import barrier, coordinator, ddp, gloo


@pytest.fixture
def first_of_two(monkeypatch):
    monkeypatch.setattr(distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(distributed, "destroy_process_group", lambda group: None)
    monkeypatch.setattr(gloo, "new_group", object)
    monkeypatch.setattr(gloo, "timeout", lambda: timedelta(minutes=30))
    return coordinator.RankCoordinator()


def test_a_long_wait_at_a_barrier_warns_once(first_of_two, monkeypatch):
    monkeypatch.setattr(barrier, "default_store", distributed.HashStore)
    monkeypatch.setattr(barrier, "_OVERDUE_SECONDS", -1)
    with pytest.warns(UserWarning, match="still waiting") as caught:
        assert not barrier.barrier("run", 0.3, "still waiting")
    assert len(caught) == 1


def test_a_minutes_wait_in_an_exchange_warns_and_says_where(first_of_two, monkeypatch):
    work = mock.Mock(is_completed=mock.Mock(side_effect=[False] * 90 + [KeyboardInterrupt]))
    monkeypatch.setattr(distributed, "all_gather", lambda *args, **kwargs: work)
    with (
        pytest.warns(UserWarning, match="rank 0 has waited 60 s for the others, at a save"),
        pytest.raises(KeyboardInterrupt),
    ):
        first_of_two.gather("a save", None)


def test_a_rank_that_has_left_makes_no_exchange(first_of_two):
    first_of_two.leave()
    with pytest.raises(RuntimeError, match="rank 0 left its run after an error, before a save"):
        first_of_two.gather("a save", None)


def test_buckets_that_cannot_be_restored_are_warned_about():
    wrapper = SimpleNamespace(static_graph=True, _has_rebuilt_buckets=False)
    with pytest.warns(UserWarning, match="may not be exact.*without static_graph="):
        ddp.load_state_dict(wrapper, {"order": [1, 0], "syncs_buffers": True}, size=3)
