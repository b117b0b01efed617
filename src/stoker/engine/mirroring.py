"""Fetches the files of a run at a URL when `run` is called, and sends them when it returns."""

from collections.abc import Iterator
from contextlib import contextmanager

from stoker.engine.ranks import Ranks
from stoker.messages import say
from stoker.storage.mirror import Mirror


@contextmanager
def mirroring(mirror: Mirror | None, ranks: Ranks, is_paused: bool) -> Iterator[None]:
    """The block calls `accept` once the run may write there. An evaluator inside does nothing."""
    if mirror is None:
        yield
        return
    mirror.runs += 1
    try:
        if mirror.runs > 1:
            yield
            return
        mirror.is_owner, mirror.may_send = ranks.is_writer, False
        if is_paused:
            ranks.coordinator.run_on_all("the run's claim", mirror.check_claim)
        ranks.coordinator.run_on_all("the run's files", mirror.pull)
        mirror.may_send = is_paused
        try:
            yield
        except BaseException:
            _send_after_error(mirror)
            raise
        ranks.coordinator.run_on_all("the run's files", lambda: _send(mirror))
        if ranks.coordinator.size > 1:
            # For what the script does next, such as loading the best model.
            ranks.coordinator.run_on_all("the run's files", mirror.pull)
    finally:
        mirror.runs -= 1


def accept(mirror: Mirror, ranks: Ranks, is_own: bool, goes_on: bool, has_finished: bool) -> None:
    """A finished run claims the URL only if it finds something to send. An evaluator never does."""

    def claim() -> int | None:
        mirror.claim()
        return mirror.start

    if mirror.runs == 1:
        mirror.is_owner = mirror.is_owner and is_own
        if goes_on:
            mirror.start = ranks.coordinator.run_on_all("the run's claim", claim)[0]
        mirror.may_send = goes_on or has_finished


def _send(mirror: Mirror) -> None:
    if mirror.may_send and (mirror.start is not None or mirror.has_changes()):
        mirror.claim()
        mirror.push(whole=True)


def _send_after_error(mirror: Mirror) -> None:
    """It must not hide the error. A resume needs no more than the last checkpoint has sent."""
    try:
        if not mirror.is_superseded:
            _send(mirror)
    except (OSError, RuntimeError) as error:
        say(f"The run's latest files were not sent: {error}")
