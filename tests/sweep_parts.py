"""Runs to look at."""

import json

from parts import strict_json

from stoker import Engine
from stoker.cli.main import main
from stoker.extensions import Evaluate, LogReport
from stoker.media import Image


def train(out, rows, config=None, to=(), **options):
    """A run whose log has these rows, one for each iteration."""
    trainer = Engine(lambda row: row, out=out, config=config)
    trainer.extend(LogReport(trigger=(1, "iteration"), to=to, **options))
    trainer.run(rows)
    return trainer


def write_log(folder, rows, name="log"):
    """Without a record."""
    folder.mkdir(parents=True, exist_ok=True)
    counted = [row | {"iteration": number} for number, row in enumerate(rows, 1)]
    (folder / name).write_text(json.dumps(counted))


def write_foreign_runs(folder):
    """As the three libraries lay them out. The lowest validation losses are 1, 4 and 2."""
    history = [{"epoch": 0.5, "loss": 5, "step": 1}, {"epoch": 1.0, "eval_loss": 2, "step": 2}]
    state = json.dumps({"global_step": 2, "log_history": history}, indent=2)
    for name, text in {
        "keras/history.csv": "epoch,loss,val_loss\r\n0,5,6\r\n1,4,1\r\n",
        "lightning/metrics.csv": "epoch,step,train_loss,val_loss\n0,0,5,\n0,1,,4\n",
        "trainer/checkpoint-2/trainer_state.json": state,
    }.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_bytes(text.encode())


def validated(out, trigger=(1, "epoch"), to=(), best=141, **options):
    """A row every 10 iterations. For 47 iterations an epoch, validation falls between the rows."""
    trainer = Engine(lambda engine, _: {"loss": 1 / engine.state.iteration}, out=out)

    def validate(_):
        return {"loss": 1 + abs(trainer.state.iteration - best), "picture": Image([[0.0]])}

    log = LogReport(trigger=(10, "iteration"), to=to)
    trainer.extend(Evaluate(None, validate, [0], trigger=trigger, **options), log)
    return trainer


def shown(capsys, *arguments):
    """What `stoker show` prints."""
    capsys.readouterr()
    assert main(["show", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def listed(capsys, *arguments):
    return strict_json(shown(capsys, *arguments, "--json"))


def report(output, *arguments):
    assert main(["report", *map(str, arguments), "-o", str(output)]) == 0
    return output
