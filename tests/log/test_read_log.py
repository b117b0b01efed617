import codecs
import json
import math
import os
import sys

import pandas
import pytest
import pytorch_pfn_extras as ppe
from hypothesis import given
from hypothesis import strategies as st
from parts import ROOT, column
from sink_parts import ODD_KEYS, job

from stoker import Engine, read_log

ROWS = [{"loss": 0.5, "損\u2028": "a}", "epoch": 1}, {"loss": -1e-07, "x": [{"y": None}, True]}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXTS = {"array": json.dumps(ROWS, indent=4, ensure_ascii=False), "lines": LINES}


def written(tmp_path, content, name="log"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize("name", ["log", "log.jsonl", "log_{iteration}", "history.json"])
def test_a_runs_rows_come_back_with_non_finite_numbers_as_floats(name, tmp_path):
    def edit(row):
        row.update(dict.fromkeys(ODD_KEYS, 1), note="no NaN", deep=[{"x": -math.inf}])

    trainer, log = job(tmp_path, (), lambda x: x, every=1, log_name=name, postprocess=edit)
    trainer.run([math.nan, math.inf, *range(9)])
    written(tmp_path, "{}", "args.json" if "log" in name else "notes.txt")

    assert repr(read_log(tmp_path)) == repr(log.log)
    assert repr(read_log(str(tmp_path / name.format(iteration=11)))) == repr(log.log)
    with pandas.option_context("future.infer_string", False):  # Arrow refuses a lone surrogate.
        assert pandas.DataFrame(read_log(tmp_path))["loss"].dtype == "float64"


def test_the_stored_run_opens():
    assert column(read_log(ROOT / "tests/fixtures/logs-and-state"), "iteration") == [4, 6]


@pytest.mark.parametrize(
    "options",
    [{}, {"filename": "log.jsonl"}, {"format": "json-lines", "append": True}, {"format": "yaml"}],
)
def test_the_logs_of_pfn_extras_open(options, tmp_path):
    """Its default is Chainer's format: an indented array, with bare NaN."""
    manager = ppe.training.ExtensionsManager({}, {}, 3, iters_per_epoch=1, out_dir=str(tmp_path))
    manager.extend(ppe.training.extensions.LogReport(**options))
    for loss in (0.5, math.nan, -math.inf):
        with manager.run_iteration():
            ppe.reporting.report({"main/loss": loss})
    rows = read_log(tmp_path)
    assert repr(column(rows, "main/loss")) == "[0.5, nan, -inf]"
    assert column(rows, "epoch") == [1, 2, 3]


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_line_ends_marks_and_blank_lines_change_nothing(form, line_end, encoding, tmp_path):
    text = line_end + TEXTS[form].replace("\n", line_end)
    assert read_log(written(tmp_path, text.encode(encoding))) == ROWS


@pytest.mark.parametrize("after", [b"", b"\r\n", b"\0\0\0"])
def test_json_lines_may_be_torn_anywhere(after, tmp_path):
    content = (LINES + LINES).encode()
    for size in range(len(content) + 1):
        if after and content[size:][:1] and content[size] & 0xC0 == 0x80:
            continue  # Inside a character, only the file's end can follow.
        whole = (content[: size + 1]).count(b"\n")
        path = written(tmp_path, content[:size] + after, "log.jsonl")
        assert read_log(path) == (ROWS + ROWS)[:whole]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (codecs.BOM_UTF8 + b" \n", "empty"),
        ('[\n{"a": 1},\n{"a"', "cut short, at line 3"),
        ('[\n{"a": 1},\n{"a": x},\n{}]', "line 3 is not JSON, at 'x},'"),
        ('{"a": 1}\n{"a"\n{"a": 1}', "line 2 is not JSON"),
        ('{"a": 1}\n{"a": 1}{"a": 2}', "line 2 is not JSON"),
        ('{"a": 1}\nKilled', "line 2 is not JSON, at 'Killed'"),
        ("{'a': 1}", "line 1 is not JSON"),
        ('{\n  "lr": 0.1\n}', "one JSON object"),
        ("[1, 2]", "row 1 is 1"),
        ('{"a": 1}\n[2]', r"row 2 is \[2\]"),
        ("id,label\n1,2", "begins with 'id,label.* a column epoch, iteration or step"),
        ("- a: [1\n", "not YAML"),
        (b"PK\x03\x04\x80\xff", "not UTF-8 text"),
        ('[{"caf\xe9": 1}]'.encode("latin-1"), "not UTF-8 text, from byte 6"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(f'{{"a": {"9" * 5000}}}', "digits", id="long"),
    ],
)
def test_anything_else_names_the_file_and_the_cause(content, cause, tmp_path):
    with pytest.raises(ValueError, match=cause) as caught:
        read_log(written(tmp_path, content))
    assert str(caught.value).startswith(str(tmp_path / "log"))


@given(st.sampled_from(list(TEXTS.values())), st.integers(0, 150), st.binary(max_size=3))
def test_a_damaged_log_gives_rows_or_a_message(tmp_path_factory, text, place, damage):
    content = text.encode()
    path = written(tmp_path_factory.getbasetemp(), content[:place] + damage + content[place + 2 :])
    try:
        assert all(isinstance(row, dict) for row in read_log(path))
    except ValueError as error:
        assert str(path) in str(error)


def test_what_is_too_large_or_endless_is_refused_unread(tmp_path):
    os.truncate(written(tmp_path, "["), 3 << 30)
    with pytest.raises(ValueError, match="3.0 GiB, and the limit is 1 GiB"):
        read_log(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        read_log(tmp_path / "pipe")


def test_settings_on_one_line_are_no_log_but_a_first_row_is(tmp_path):
    with pytest.raises(ValueError, match="args.json .* one JSON object"):
        read_log(written(tmp_path, '{"lr": 0.1, "epochs": 3}', "args.json").parent)
    assert read_log(written(tmp_path, '{"iteration": 1}\n', "metrics.json")) == [{"iteration": 1}]


def test_yaml_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(ValueError, match="pip install pyyaml"):
        read_log(written(tmp_path, "- a: 1"))


def test_a_path_without_one_log_says_what_is_there(tmp_path):
    (tmp_path / "digits").mkdir()
    written(tmp_path / "digits", "[]")
    with pytest.raises(FileNotFoundError, match="does not exist. Did you mean .*digits"):
        read_log(tmp_path / "digit")
    with pytest.raises(FileNotFoundError, match="holds runs.*digits"):
        read_log(tmp_path)
    for name in ("train.jsonl", "val.jsonl"):
        written(tmp_path, "", name)
    with pytest.raises(ValueError, match="several logs.*train.jsonl.*val.jsonl"):
        read_log(tmp_path)
    with pytest.raises(TypeError, match=r"trainer\.out"):
        read_log(Engine(lambda batch: None))
