"""Each slip is explained with what was given and what to write, at the user's own line."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from parts import idle, sgd
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stoker import Events, Extension, arguments, extensions, sinks
from stoker.engine.mirroring import mirroring
from stoker.messages import warn

END = Events.EPOCH_COMPLETED


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: END(priority="high"), "priority= is 'high', not a number such as Priority.READER"),
        (lambda: idle().on(END)(ReduceLROnPlateau(sgd()).step), 'minimize="val/loss"'),
        (lambda: idle().register_events("a", event_to_attr=["b"]), r"\['b'\], not a dictionary"),
        (lambda: idle().remove_event_handler(print, END), "the function print is not found"),
        (lambda: idle().load_state_dict("saved.pt"), "takes a mapping, not 'saved.pt'"),
        (lambda: idle().run([0], epoch_length=0), "epoch_length is 0.*from 1 up"),
        (lambda: idle().listen(print, keys=[1]), r"keys= is \[1\], but takes names or patterns"),
        (lambda: extensions.LogReport(trigger=None), r'None is not a trigger. Write \(n, "epoch"'),
        (lambda: extensions.Checkpoint({}, keep_every=5), "keep_every= is wrong: 5 is not a"),
        (lambda: arguments.check_optimizer(torch.optim.SGD), "the class SGD, not an optimizer"),
        (lambda: sinks.Plot("plot.doc"), "filename= is 'plot.doc'.*must end in .png"),
    ],
)
def test_a_slip_is_explained(slip, message):
    with pytest.raises((TypeError, ValueError), match=message):
        slip()


def test_an_epoch_that_does_not_end_is_warned_about():
    trainer = idle()
    trainer.extend(Extension())
    with pytest.warns(UserWarning, match="triggers of Extension count epochs.*by iteration 20"):
        trainer.run(itertools.count(), max_iters=30)


def test_a_warning_passes_over_contextlib_and_torch_to_the_users_line():
    trainer, extension, layer = idle(), Extension(), torch.nn.Module()
    extension.close = layer.forward = functools.partial(warn, "look here")
    trainer.extend(extension)
    with pytest.warns(UserWarning, match="look here") as caught:
        trainer.run([0])
        layer()
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_a_failure_to_send_the_files_does_not_hide_the_runs_error(capsys):
    mirror = mock.Mock(runs=0, is_superseded=False)
    mirror.push.side_effect = OSError("the bucket is gone")
    with pytest.raises(KeyError), mirroring(mirror, idle().ranks, is_paused=True):
        raise KeyError
    assert "latest files were not sent: the bucket is gone" in capsys.readouterr().err
