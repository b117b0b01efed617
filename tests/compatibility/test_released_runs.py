"""Folders that da33741 wrote go on to the end that it reached. Warnings are errors here too."""

import shutil

import pytest
import released_job
import torch
from parts import ROOT, files_in, read_rows, timeless
from ranks import launch
from released_job import EPOCHS, SAVED_AT
from sink_parts import pixels_of, shown_in

from stoker import load_checkpoint, read_log
from stoker.cli.main import main

FIXTURES = ROOT / "tests/fixtures/format-1"
KINDS = ["single", "ddp", "fsdp"]


def go_on(folder, kind):
    """Each copy of a fixture, and an unbroken longer run to compare the extended one with."""
    return {
        "stopped": released_job.run(folder / f"{kind}-stopped", kind),
        "finished": released_job.run(folder / f"{kind}-finished", kind),
        "extended": released_job.run(folder / f"{kind}-extended", kind, EPOCHS + 1),
        "fresh": released_job.run(folder / f"{kind}-fresh", kind),
        "longer": released_job.run(folder / f"{kind}-longer", kind, EPOCHS + 1),
    }


def ddp(out, rank):
    return go_on(out.parent, "ddp")


def fsdp(out, rank):
    return go_on(out.parent, "fsdp")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(FIXTURES, tmp_path_factory.mktemp("released") / "runs")
    for kind in KINDS:
        shutil.copytree(folder / f"{kind}-finished", folder / f"{kind}-extended")
    return folder


@pytest.fixture(scope="module")
def on_ranks(folder):
    return launch(2, folder, ddp, fsdp)


@pytest.fixture(scope="module", params=KINDS)
def ran(request, folder):
    """The kind, and what each of its ranks returned."""
    kind = request.param
    ranks = [go_on(folder, kind)] if kind == "single" else request.getfixturevalue("on_ranks")[kind]
    return kind, ranks


def plain(value):
    """Pictures as their pixels, since their encoding depends on Pillow's version."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    is_file = isinstance(value, bytes) and value.startswith(b"\x89PNG")
    is_url = isinstance(value, str) and value.startswith("data:image/png")
    return pixels_of(value).tolist() if is_file or is_url else value


def contents(out):
    names = [name for name in files_in(out) if not name.startswith(("check", "tensor", ".lock"))]
    return plain(
        {
            **shown_in(out),
            "plot": (out / "plot.png").exists(),
            "files": names,
            "log": timeless(read_rows(out / "log")),
            "epochs": timeless(read_rows(out / "epochs.jsonl")),
            "best": torch.load(out / "best.pt"),
            "objects": load_checkpoint(out)["model"],
            "momentum": load_checkpoint(out)["optimizer"]["state"],
        }
    )


@pytest.mark.parametrize(
    ("case", "steps"), [("stopped", 5 * EPOCHS - SAVED_AT), ("finished", 0), ("fresh", 5 * EPOCHS)]
)
def test_a_run_ends_as_it_did_in_the_release(ran, folder, case, steps):
    kind, ranks = ran
    expected = contents(FIXTURES / f"{kind}-finished")
    assert [each[case] for each in ranks] == [(expected["objects"], steps)] * len(ranks)
    assert contents(folder / f"{kind}-{case}") == expected


def test_a_finished_run_is_extended_as_if_it_had_never_stopped(ran, folder):
    kind, ranks = ran
    assert [each["extended"] for each in ranks] == [(each["longer"][0], 5) for each in ranks]
    assert contents(folder / f"{kind}-extended") == contents(folder / f"{kind}-longer")


@pytest.mark.parametrize("kind", KINDS)
def test_the_readers_open_it(kind, tmp_path, capsys):
    stopped = FIXTURES / f"{kind}-stopped"
    assert [row["iteration"] for row in read_log(stopped)] == [3, 6, 9, 12]
    assert main(["show", str(stopped)]) == 0
    assert f"would go on from iteration {SAVED_AT}" in capsys.readouterr().out
    assert main(["report", str(stopped), "-o", str(tmp_path / "page.html")]) == 0
    assert "text 12" in (tmp_path / "page.html").read_text()
