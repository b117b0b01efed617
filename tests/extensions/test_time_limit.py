"""`TimeLimit` in one process. Its tests on two ranks are in test_launchers.py."""

import signal
import time
from datetime import timedelta

import pytest
from jobs import Job, Samples, checkpoints_in
from parts import idle
from torch.utils.data import DataLoader

from stoker import Events, Extension
from stoker.extensions import TimeLimit
from stoker.storage.record import read_record

HOUR = 3600


def data():
    return DataLoader(Samples(12, augment=True), batch_size=3, shuffle=True)


def limited(out, seconds=HOUR, over_on=None, **options):
    """Epochs have four iterations. An hour passes in a handler of the event `over_on`."""
    job, limit = Job(data, out, trigger=(9, "epoch"), **options), TimeLimit(seconds)
    job.trainer.extend(limit)
    if over_on is not None:
        job.trainer.add_event_handler(over_on, pass_an_hour)
    return job, limit


def pass_an_hour(engine):
    engine.control.called_at -= HOUR


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [
        (1.5, 1.5),
        (timedelta(hours=3, minutes=50), 13800),
        ("3:50:00", 13800),
        ("90", 5400),
        ("3:50", 230),
        ("1-12", 129600),
        ("0-1:30", 5400),
        ("2-00:01:05", 172865),
    ],
)
def test_a_limit_may_be_written_as_for_sbatch(limit, seconds):
    assert TimeLimit(limit).seconds == seconds


@pytest.mark.parametrize(
    "limit", [0, -1, float("nan"), True, None, "", "4h", "1:2:3:4", "0:00", timedelta(0)], ids=repr
)
def test_any_other_limit_is_refused(limit):
    with pytest.raises(ValueError, match='not a time above 0.* such as "3:50:00"'):
        TimeLimit(limit)


def test_without_a_checkpoint_it_is_an_error_before_the_first_step():
    trainer = idle()
    trainer.extend(TimeLimit(HOUR))
    with pytest.raises(ValueError, match="has no Checkpoint. Add Checkpoint"):
        trainer.run([0])
    assert trainer.state.iteration == 0


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("event", "iteration"),
    [
        (Events.ITERATION_STARTED(once=2), 2),
        (Events.ITERATION_COMPLETED(once=4), 4),
        (Events.EPOCH_COMPLETED(once=2), 8),
    ],
    ids=str,
)
def test_it_saves_closes_and_returns_and_a_rerun_is_exact(
    tmp_path, capsys, event, iteration, background
):
    class Closes(Extension):
        def close(self):
            print("closed")

    def script(seconds):
        job, limit = limited(tmp_path, seconds, event, background=background)
        job.trainer.extend(Closes())
        job.trainer.add_event_handler(Events.COMPLETED, print, "completed")
        return job.run(max_epochs=3), job.steps, limit.reached

    assert script(HOUR)[1:] == (iteration, True)
    printed = capsys.readouterr()
    assert printed.out == "closed\n" and f"saved iteration {iteration}." in printed.err
    assert checkpoints_in(tmp_path) == [f"000001-iteration-{iteration}"]
    assert read_record(tmp_path)["status"] == "suspended"
    assert script(2 * HOUR) == (Job(data).plain_loop(3), 12 - iteration, False)
    assert capsys.readouterr().out == "completed\nclosed\n"


def test_each_call_of_run_has_the_whole_time_and_takes_a_step_at_least(tmp_path):
    job, limit = limited(tmp_path, 1e-9)
    ends = []
    while not ends or limit.reached:
        weights = job.run(max_epochs=2)
        ends.append(job.trainer.state.iteration)
    assert (ends, weights) == (list(range(1, 9)), Job(data).plain_loop(2))


def test_the_time_of_a_resume_counts_and_that_before_the_call_does_not(tmp_path):
    job, limit = limited(tmp_path, HOUR)
    job.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), job.trainer.interrupt)
    job.run()
    pass_an_hour(job.trainer)
    job.run()
    assert (job.steps, limit.reached) == (4, False)

    job, limit = limited(tmp_path, 0.2)
    job.model.register_load_state_dict_post_hook(lambda *_: time.sleep(0.2))
    job.run(max_epochs=2)
    assert (job.steps, limit.reached) == (1, True)


def test_a_signal_or_an_error_in_the_same_iteration_is_not_the_limit(tmp_path):
    event = Events.ITERATION_STARTED(once=4)
    job, limit = limited(tmp_path / "signal", over_on=event)
    job.trainer.add_event_handler(Events.EPOCH_COMPLETED, signal.raise_signal, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        job.run(max_epochs=2)
    assert not limit.reached

    job, limit = limited(tmp_path / "error", over_on=event)
    job.trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.run(max_epochs=2)
    assert not limit.reached
