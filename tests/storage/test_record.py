"""`config=`, and the record in `run.json`."""

import argparse
import dataclasses
import enum
import functools
import json
import math
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from parts import echo, idle, sgd, strict_json

from stoker import Events, create_supervised_evaluator, create_supervised_trainer, read_log
from stoker.extensions import Checkpoint, EarlyStopping, LogReport
from stoker.storage import record


def record_of(out):
    return strict_json((out / "run.json").read_text())


@dataclasses.dataclass
class Optim:
    lr: float = 0.1
    betas: tuple = (0.9, 0.99)


@dataclasses.dataclass
class Settings:
    optim: Optim = dataclasses.field(default_factory=Optim)


class Size(enum.Enum):
    SMALL = 1


class Plain:
    def __init__(self):
        self.width = 3


EXPECTED = {"optim": {"lr": 0.1, "betas": [0.9, 0.99]}}


@pytest.mark.parametrize(
    "config",
    [
        EXPECTED,
        Settings(),
        argparse.Namespace(optim=Optim()),
        OmegaConf.structured(Settings),
        OmegaConf.create(
            {"all": EXPECTED | {"optim": {"lr": "${lr}", "betas": [0.9, 0.99]}}, "lr": 0.1}
        ).all,
    ],
    ids=["dict", "dataclass", "Namespace", "OmegaConf", "interpolation"],
)
def test_each_kind_of_config_is_recorded(tmp_path, config):
    idle(out=tmp_path, config=config).run([0])
    assert record_of(tmp_path)["config"] == EXPECTED


def odd_values():
    return {
        "tuple": (1, 2),
        "path": Path("a/b"),
        "nan": math.nan,
        "inf": -math.inf,
        3: "number",
        "set": {"b", "a"},
        "dtype": torch.float16,
        "device": torch.device("cpu"),
        "enum": Size.SMALL,
        "class": torch.nn.ReLU,
        "function": lambda: 0,
        "partial": functools.partial(max, 1),
        "numpy": np.float32(0.5),
        "array": np.arange(5000),
        "tensor": torch.ones(2),
        "object": Plain(),
        "layer": torch.nn.Dropout(0.1),
        "surrogate": "\udc80",
    }


def test_values_that_json_lacks_are_described_and_do_not_count_as_changed(tmp_path):
    for epochs in (1, 2):
        trainer = idle(out=tmp_path, config=odd_values())
        trainer.extend(Checkpoint({}))
        trainer.run([0], max_epochs=epochs)
    config = record_of(tmp_path)["config"]
    assert [config[key] for key in ("tuple", "path", "nan", "set")] == [
        [1, 2],
        "a/b",
        "NaN",
        ["a", "b"],
    ]
    assert config["object"] == {"class": "Plain", "width": 3}
    assert "0x" not in json.dumps(config)


def test_a_config_that_cannot_be_described_is_refused_with_its_key():
    with pytest.raises(TypeError, match=r"config.data.locks\[0\] is an object of type object"):
        idle(config={"data": {"locks": [object()]}})
    with pytest.raises(TypeError, match="config= is 'train.yaml', not a mapping"):
        idle(config="train.yaml")
    endless = {}
    endless["again"] = endless
    with pytest.raises(ValueError, match="config.again.* holds itself"):
        idle(config=endless)


def test_the_factories_take_one(tmp_path):
    model = torch.nn.Linear(1, 1)
    engines = {
        "a": create_supervised_trainer(
            model, sgd(), torch.nn.MSELoss(), out=tmp_path / "a", config=EXPECTED
        ),
        "b": create_supervised_evaluator(model, out=tmp_path / "b", config=EXPECTED),
    }
    for name, engine in engines.items():
        engine.run([(torch.ones(1, 1), torch.ones(1, 1))])
        assert record_of(tmp_path / name)["config"] == EXPECTED


def test_it_holds_no_password_and_no_environment_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    monkeypatch.setattr(sys, "argv", ["train.py", "--db=postgres://me:hunter2@host/db"])
    config = OmegaConf.create({"url": "https://me:hunter2@host/a@b", "token": "${oc.env:TOKEN}"})
    others = {"path": Path("s3://me:hunter2@host"), "slash": "ftp://me:a/hunter2@host"}
    idle(
        out=tmp_path, config=dict(config.items_ex(resolve=False)) | {"more": others, "node": config}
    ).run([0])
    assert "hunter2" not in (tmp_path / "run.json").read_text()
    assert record_of(tmp_path)["config"]["url"] == "https://me:***@host/a@b"


def raising(error):
    def handler():
        raise error

    return handler


@pytest.mark.parametrize(
    ("handler", "status"),
    [
        (lambda: None, "finished"),
        (lambda engine: engine.terminate(), "stopped"),
        (lambda engine: engine.interrupt(), "suspended"),
        (raising(KeyboardInterrupt), "suspended"),
        (raising(ZeroDivisionError), "failed"),
    ],
)
def test_the_status_follows_the_run(tmp_path, handler, status):
    trainer, during = idle(out=tmp_path), []
    trainer.add_event_handler(Events.STARTED, lambda: during.append(record_of(tmp_path)["status"]))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, handler)
    with suppress(KeyboardInterrupt, ZeroDivisionError):
        trainer.run(range(3))
    assert (during, record_of(tmp_path)["status"]) == (["running"], status)


def test_each_start_is_recorded_under_one_id(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys\nfrom stoker import Engine\nfrom stoker.extensions import Checkpoint\n"
        "for epochs in (1, 2):\n    trainer = Engine(lambda batch: None, out=sys.argv[1])\n"
        "    trainer.extend(Checkpoint({}))\n    trainer.run(range(3), max_epochs=epochs)\n"
    )
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Begin"]):
        subprocess.run([*git, *command], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    subprocess.run([sys.executable, script, tmp_path / "run"], check=True, capture_output=True)
    first, second = record_of(tmp_path / "run")["starts"]
    assert (first["iteration"], second["iteration"], second["git_commit"]) == (0, 3, commit)
    assert second["command"] == [str(script), str(tmp_path / "run")]
    assert second["versions"]["torch"] == torch.__version__


def test_a_long_step_still_shows_signs_of_life(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "HEARTBEAT_SECONDS", 0.01)

    def wait_for_one():
        first, deadline = record_of(tmp_path)["alive_at"], time.monotonic() + 30
        while record_of(tmp_path)["alive_at"] == first:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    trainer = idle(out=tmp_path)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, wait_for_one)
    trainer.run([0])


def test_an_evaluator_leaves_the_trainers_record_alone(tmp_path):
    trainer = idle(out=tmp_path, config={"a": 1})
    inner = idle(out=tmp_path / "inner")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: inner.run([0]))
    trainer.extend(Checkpoint({}))
    trainer.run([0])
    before = record_of(tmp_path)
    idle(out=tmp_path).run([0])
    assert (record_of(tmp_path), list(tmp_path.glob("inner/*"))) == (before, [])


def test_a_fresh_run_moves_the_earlier_record_with_its_files(tmp_path):
    for number in (1, 2):
        trainer = echo(out=tmp_path, config={"number": number})
        trainer.extend(
            LogReport(log_name="history.json"), EarlyStopping(minimize="loss", patience=9)
        )
        trainer.run([float(number)])
    assert record_of(tmp_path / "earlier/1")["config"] == {"number": 1}
    assert record_of(tmp_path / "earlier/1")["id"] != record_of(tmp_path)["id"]
    assert read_log(tmp_path)[0]["loss"] == 2


def test_a_file_of_that_name_that_is_the_users_stays(tmp_path):
    (tmp_path / "run.json").write_text('{"mine": 1}')
    idle(out=tmp_path).run([0])
    assert record_of(tmp_path) == {"mine": 1}
    trainer = echo(out=tmp_path / "other")
    trainer.extend(LogReport(log_name="run.json"))
    trainer.run([7.0])
    assert read_log(tmp_path / "other")[0]["loss"] == 7
