"""`read_log` on Stoker's CSV and on what Lightning, Keras and Hugging Face write."""

import codecs
import csv
import io
import json
import math
import os
import resource
import subprocess
import sys
import warnings

import pandas
import pytest
import torch
from parts import column
from sink_parts import ODD_KEYS, job

from stoker import read_log, sinks

# What the CSVLogger of Keras 3.16 wrote for validation_freq=2, and then for initial_epoch=4.
KERAS = """\
epoch,accuracy,loss,val_accuracy,val_loss\r
0,0.5625,0.6726189851760864,NA,NA\r
1,0.5625,0.6724270582199097,0.5625,0.6722352504730225\r
2,0.5625,0.6722351908683777,NA,NA\r
3,0.5625,0.67204350233078,0.5625,0.6718519926071167\r
"""
KERAS_RESUMED = """\
epoch,accuracy,loss,val_accuracy,val_loss\r
4,0.5625,0.6718519330024719,0.5625,0.6716605424880981\r
5,0.5625,0.6716604828834534,0.5625,0.6714691519737244\r
"""

TABLE = [
    ["epoch", "iteration", "loss", "val/loss", "note"],
    [1, 1000, 0.5, "", "größer; oder, nicht"],
    [2, 2000, 1.125, 1234.5, ""],
    [3, 3000, -1e-07, 2.0, "v1.5"],
]
ROWS = [{k: v for k, v in zip(TABLE[0], row, strict=True) if v != ""} for row in TABLE[1:]]


def written(folder, content, name="log.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def saved(table, delimiter=",", number=str, **options):
    text = io.StringIO()
    cells = ([cell if isinstance(cell, str) else number(cell) for cell in row] for row in table)
    csv.writer(text, delimiter=delimiter, **options).writerows(cells)
    return text.getvalue()


def german(number):
    return f"{number:,}".translate(str.maketrans(",.e", ".,E"))


def test_stokers_csv_gives_the_rows_of_its_log(tmp_path):
    def edit(row):
        row.update(dict.fromkeys((key for key in ODD_KEYS if key != "\udc80"), 0.25))
        row.update(text="=1+1", lines='a,"b"\nc', deep=[{"x": 1.5}], flag=True, big=2**70)
        row.update({"late": -math.inf} if row["iteration"] > 1 else {})

    trainer, log = job(tmp_path, sinks.CSV(), lambda x: x, 1, log_name=None, postprocess=edit)
    trainer.run([math.nan, 1e-300, 1.234])
    for path in (tmp_path, tmp_path / "log.csv"):
        assert json.dumps(read_log(path), sort_keys=True) == json.dumps(log.log, sort_keys=True)


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"x": torch.ones(1), "labels": torch.zeros(1)}


def test_lightnings_rows_count_finished_iterations_and_epochs(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.batches, self.epochs = torch.nn.Linear(1, 1), 0.0, 0.0

            def on_train_epoch_start(self):
                self.epochs += 1

            def training_step(self, batch):
                self.batches += 1
                self.log_dict({"batches": self.batches, "epochs": self.epochs})
                return self.layer(batch["x"]).sum()

            def validation_step(self, batch):
                self.log("val_batches", self.batches)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        logger, loader = lightning.pytorch.loggers.CSVLogger(tmp_path), torch.utils.data.DataLoader
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", logger=logger, max_epochs=2, log_every_n_steps=2, **quiet
        )
        trainer.fit(Module(), loader(Batches()), loader(Batches()))

    def trained(epoch, iteration):
        return {"epoch": epoch, "iteration": iteration, "epochs": epoch, "batches": iteration}

    def validated(epoch):
        return {"epoch": epoch, "iteration": 4 * epoch, "val_batches": 4 * epoch}

    second = [trained(2, 6), trained(2, 8), validated(2)]
    assert read_log(logger.log_dir) == [trained(1, 2), trained(1, 4), validated(1), *second]
    header, *lines = (tmp_path / logger.log_dir / "metrics.csv").read_text().splitlines(True)
    resumed = written(tmp_path, "".join([header, *lines[3:]]), "metrics.csv")
    assert read_log(resumed) == second


def test_the_state_of_a_hugging_face_trainer_is_read_in_its_checkpoints_folder(tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    with warnings.catch_warnings(action="ignore"):
        import transformers

        sizes = {"per_device_train_batch_size": 1, "num_train_epochs": 2, "logging_steps": 2}
        options = {"eval_strategy": "epoch", "save_strategy": "epoch", "report_to": "none"}
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, **sizes, **options)
        trainer = transformers.Trainer(Model(1, 1), arguments, None, Batches(), Batches())
        trainer.train()

    written(tmp_path / "checkpoint-8", '{"hidden_size": 1}', "config.json")
    rows = read_log(tmp_path / "checkpoint-8")
    positions = [(row["epoch"], row["iteration"]) for row in rows]
    assert positions == [(1, 2), (1, 4), (1, 4), (2, 6), (2, 8), (2, 8)]
    for key in ("loss", "eval_loss", "learning_rate"):
        assert column(rows, key) == column(trainer.state.log_history[:6], key)
    state = json.loads((tmp_path / "checkpoint-8/trainer_state.json").read_text())
    assert read_log(written(tmp_path / "checkpoint-8", json.dumps(state), "one-line")) == rows
    with pytest.raises(FileNotFoundError, match="name one, such as .*checkpoint-8"):
        read_log(tmp_path)


@pytest.mark.parametrize("name", ["history.csv", "training.log"])
@pytest.mark.parametrize(("text", "epochs"), [(KERAS, [1, 2, 3, 4]), (KERAS_RESUMED, [5, 6])])
def test_the_epochs_of_keras_are_those_that_it_prints(text, epochs, name, tmp_path):
    path = written(tmp_path, text, name)
    frame = pandas.read_csv(path, float_precision="round_trip").assign(epoch=epochs)
    assert read_log(tmp_path) == [row.dropna().to_dict() for _, row in frame.iterrows()]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("epoch,loss\n1,0.5", {"epoch": 1, "loss": 0.5}),
        ("Step, Loss\n10, 0.5", {"iteration": 10, "Loss": 0.5}),
        ("epoch,step,loss\n1,10.0,0.5", {"epoch": 1, "iteration": 10, "loss": 0.5}),
        ("epoch,loss,step\n1,0.5,10", {"epoch": 1, "iteration": 10, "loss": 0.5}),
        ("epoch,loss\n5,0.5\n10,0.25", {"epoch": 5, "loss": 0.5}),
        ("epoch,iteration,step\n0,0,7", {"epoch": 0, "iteration": 0, "step": 7}),
    ],
)
def test_counters_that_do_not_count_from_zero_keep_their_values(text, row, tmp_path):
    assert repr(sorted(read_log(written(tmp_path, text))[0].items())) == repr(sorted(row.items()))


SPREADSHEETS = {
    "a mark": codecs.BOM_UTF8 + saved(TABLE).encode(),
    "semicolons": saved(TABLE, ";"),
    "decimal commas": saved(TABLE, ";", lambda number: str(number).replace(".", ",")),
    "quoted decimal commas": saved(TABLE, ",", lambda number: str(number).replace(".", ",")),
    "German thousands": saved(TABLE, ";", german),
    "French thousands": saved(TABLE, ";", lambda number: german(number).replace(".", "\u202f")),
    "English thousands": saved(TABLE, ",", "{:,}".format),
    "Unicode text": saved(TABLE, "\t", german).encode("utf-16"),
    "all quoted": saved(TABLE, quoting=csv.QUOTE_ALL),
    "old line ends": saved(TABLE, lineterminator="\r"),
    "empty lines": "\n" + saved(TABLE, lineterminator="\r\n\r\n"),
    "empty cells around": saved([["", *row, "", ""] for row in [[""] * 5, *TABLE, [""] * 5]], ";"),
    "a title": "sep=;\nRun 3, second try;;;;\n" + saved(TABLE, ";"),
    "a second header": saved([*TABLE[:2], TABLE[0], *TABLE[2:]]),
    "no last line end": saved(TABLE).rstrip(),
    "a torn line": saved(TABLE) + "4,4000,0.",
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_a_spreadsheet_changes_no_row(form, tmp_path):
    written(tmp_path, SPREADSHEETS[form], "saved.csv")
    assert repr(read_log(tmp_path)) == repr(ROWS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("epoch;loss\n1;1.234", "'1.234' in line 2 may have a decimal mark or a thousands sep"),
        ('epoch,loss\n1,"1,234"', "'1,234' in line 2 may have a decimal mark"),
        ("epoch;loss\n1;0.25\n2;12.345.678", "points, as in '0.25' in line 2, .* in line 3"),
        ("epoch,loss\n1,0,5", "line 2 has 3 cells, but the header has 2. .* decimal commas"),
        ("epoch;loss\n1;0,5\n2;01. Feb", "line 3 has '01. Feb' under 'loss'"),
        ("epoch,loss\n1,0.5\n2,#NAME?", "line 3 has '#NAME\\?' under 'loss'"),
        ("epoch,loss\n1,0.5\n2,about 0.4", "line 3 has 'about 0.4' under 'loss'"),
        ("epoch,loss\n1,0.5\nMean,0.5", "line 3 has 'Mean' under 'epoch'"),
        ("epoch,loss,loss\n1,2,3", "2 columns are called 'loss'"),
        ('epoch,loss\n1,"0.5\n2,0.4\n', "line 3 is not CSV"),
        ("epoch;größe\n1;2".encode("cp1252"), "not UTF-8 text, from byte 8. .* save it as UTF-8"),
    ],
)
def test_what_is_ambiguous_or_damaged_names_its_cause(content, cause, tmp_path):
    written(tmp_path, content)
    with pytest.raises(ValueError, match=f"log.csv .*{cause}"):
        read_log(tmp_path)


def test_a_table_is_a_folders_log_only_if_there_is_no_other(tmp_path):
    def adding(name, content):
        written(tmp_path, content, name)
        return read_log(tmp_path)[0]["from"]

    written(tmp_path, "id,label\n1,cat", "predictions.csv")
    written(tmp_path, "epoch=1 iteration=45 loss=0.25", "train.log")
    with pytest.raises(FileNotFoundError, match="holds no file called log"):
        read_log(tmp_path)
    written(tmp_path, '{\n "epoch": 10\n}', "args.json")
    assert adding("fold1.csv", "epoch,from\n1,fold") == "fold"
    with pytest.raises(ValueError, match="several logs.*fold1.csv.*fold2.csv"):
        adding("fold2.csv", "epoch,from\n1,fold")
    assert adding("metrics.csv", "epoch,from\n1,metrics") == "metrics"
    assert adding("history.json", '[{"from": "history"}]') == "history"
    assert adding("trainer_state.json", '{"log_history": [{"from": "state"}]}') == "state"
    assert adding("train.jsonl", '{"from": "lines"}') == "lines"
    assert adding("log", '[{"from": "log"}]') == "log"


def test_a_table_is_read_at_a_url(url, bucket):
    bucket.pipe_file(f"{url}/metrics.csv", b"epoch,loss,step\n0,0.5,9\n")
    for place in (url, f"{url}/metrics.csv"):
        assert read_log(place) == [{"epoch": 1, "loss": 0.5, "iteration": 10}]


def nested(levels):
    return '{"a": ' * levels + "1" + "}" * levels


def aliases(template):
    lines = (f"  k{n}: &k{n} {template.replace('*', f'*k{n - 1}')}" for n in range(1, 10))
    return "\n".join(["- k0: &k0 {a: 1}", *lines])


@pytest.mark.parametrize("form", ["[{}]", "{}\n{{}}", "- {}", '{{"log_history": [{}]}}'])
def test_a_row_may_have_100_levels(form, tmp_path):
    assert read_log(written(tmp_path, form.format(nested(100)), "log"))[0] == json.loads(
        nested(100)
    )
    for levels in (101, 100_000):
        with pytest.raises(ValueError, match="nested too deeply: the limit is 100 levels.$"):
            read_log(written(tmp_path, form.format(nested(levels)), "log"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: aliases("[*, *, *, *, *, *, *, *, *]"), "aliases repeat more than 1,000,000"),
        (lambda: aliases("{<<: [*, *, *, *, *, *, *, *, *]}"), "aliases repeat more than"),
        (lambda: "- &row {itself: *row}", "aliases repeat more than"),
        (lambda: "- a: 1\n" * 5_000_000, "33 MiB, and the limit for YAML is 32 MiB"),
        (lambda: "epoch\n" + "1\n" * 50_000_000, "more than 50,000,000 values"),
        (lambda: f"epoch,a\n1,{'[' * 200}{']' * 200}", "nested too deeply"),
    ],
)
def test_a_log_beyond_a_limit_gets_one_line(content, cause, tmp_path):
    path = written(tmp_path, content(), "log")
    with pytest.raises(ValueError, match=cause) as caught:
        read_log(path)
    path.unlink()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("top", ["", "---\n", "# epoch, größe\n\n--- # run 3\n"])
def test_yaml_may_have_comments_and_a_few_aliases(top, tmp_path):
    path = written(tmp_path, top + "- {sizes: &s [1, 2]}\n- {sizes: *s}", "log")
    assert read_log(path) == [{"sizes": [1, 2]}] * 2


def test_a_log_that_is_too_large_for_memory_gets_one_line(tmp_path):
    os.truncate(written(tmp_path, "[", "log"), 900 << 20)
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_AS}, (800 << 20,) * 2)"
    code = f"from stoker import read_log; {limit}; read_log('log')"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr.endswith("log: it is too large for this machine's memory.\n")
    assert "MemoryError" not in done.stderr
