"""Stored folders of each format go on to the end that they reached, without a warning."""

import functools
import itertools
import json
import math
import re
import shutil

import pytest
import released_job
import shared_files_job
import torch
from disk_faults import CHANGE, die, faulty, in_child
from parts import ROOT, column, files_in, read_rows, timeless
from ranks import launch
from released_job import EPOCHS, SAVED_AT
from sink_parts import page_data, pixels_of, shown_in

from stoker import load_checkpoint, read_log
from stoker.cli.main import main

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


@pytest.fixture(scope="module", params=["format-1", "format-2"])
def fixtures(request):
    return ROOT / "tests/fixtures" / request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory, fixtures):
    folder = shutil.copytree(fixtures, tmp_path_factory.mktemp("released") / "runs")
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


def by_rows(value, name=""):
    """A page's data, in the fields that every release has, and with a row for each iteration.

    Earlier releases placed a value at the row that holds it, not where it was reported.
    """
    if isinstance(value, dict):
        others = ("key", "run", "row", "rows", "limits", "spacing")
        return {key: by_rows(item, key) for key, item in value.items() if key not in others}
    if isinstance(value, list | tuple):
        return [by_rows(item, name) for item in value]
    if name in ("best", "at"):
        return re.sub(r"(epoch \d+, )?iteration (\d+)", lambda m: by_rows(int(m[2]), "x"), value)
    return f"row {math.ceil(value / 3)}" if name == "x" else value


def contents(out):
    shown = shown_in(out)
    names = [name for name in files_in(out) if not name.startswith(("check", "tensor", ".lock"))]
    return plain(
        {
            **shown,
            "page": by_rows(shown["page"]),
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
def test_a_run_ends_as_it_did_in_the_release(ran, fixtures, folder, case, steps):
    kind, ranks = ran
    expected = contents(fixtures / f"{kind}-finished")
    assert [each[case] for each in ranks] == [(expected["objects"], steps)] * len(ranks)
    assert contents(folder / f"{kind}-{case}") == expected


@pytest.mark.parametrize(
    ("case", "validations", "pictures"),
    [
        ("finished", [6, 12, 15], [(2, 6), (2, 9), (3, 12)]),
        ("stopped", [6, 10, 15], [(2, 6), (2, 9), (3, 12)]),
        ("fresh", [5, 10, 15], [(1, 4), (2, 8), (3, 12)]),
    ],
)
def test_values_from_before_the_record_had_their_iterations_stay_at_their_rows(
    ran, folder, case, validations, pictures
):
    page = page_data(folder / f"{ran[0]}-{case}/report.html")
    assert page["panels"][0]["curves"][1]["x"] == validations
    moments = [f"epoch {epoch}, iteration {iteration}" for epoch, iteration in pictures]
    assert column(page["slides"][0]["frames"], "at") == moments


def test_a_finished_run_is_extended_as_if_it_had_never_stopped(ran, folder):
    kind, ranks = ran
    assert [each["extended"] for each in ranks] == [(each["longer"][0], 5) for each in ranks]
    assert contents(folder / f"{kind}-extended") == contents(folder / f"{kind}-longer")


@pytest.mark.parametrize("kind", KINDS)
def test_the_readers_open_it(kind, fixtures, tmp_path, capsys):
    stopped = fixtures / f"{kind}-stopped"
    assert [row["iteration"] for row in read_log(stopped)] == [3, 6, 9, 12]
    assert main(["show", str(stopped)]) == 0
    assert f"would go on from iteration {SAVED_AT}" in capsys.readouterr().out
    assert main(["report", str(stopped), "-o", str(tmp_path / "page.html")]) == 0
    assert "text 12" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("is_at_url", [False, True])
@pytest.mark.parametrize("name", ["local", "bucket"])
def test_shared_files_open_where_they_were_and_where_they_are_copied_to(
    name, is_at_url, tmp_path, url, bucket
):
    out = shutil.copytree(ROOT / "tests/fixtures/format-2-shared" / name, tmp_path / "run")
    if is_at_url:
        bucket.put(str(out), out := url, recursive=True)
    saved, length = load_checkpoint(out)["model"], shared_files_job.LENGTH
    assert saved["frozen"].equal(torch.arange(2048.0).view(32, 64).T)
    assert saved["head"].sum() == sum(range(shared_files_job.SAVED_AT))
    assert len(read_log(out)) >= shared_files_job.SAVED_AT
    trainer, model = shared_files_job.run(out)
    assert trainer.run_record.start == "resumed" and model.head.sum() == sum(range(length))
    assert column(read_log(out), "loss") == [abs(batch - 100) for batch in range(length)]
    assert torch.load(trainer.out / "best.pt")["head"].sum() == sum(range(150))


def test_format_1_stays_until_a_checkpoint_of_format_2_is_whole(tmp_path):
    def formats():
        return [json.loads(path.read_text())["format"] for path in out.glob("*/*/manifest.json")]

    def doomed(at):
        with faulty(out / "checkpoints", CHANGE, at, die):
            released_job.run(out, "single")

    out, fixtures, seen = tmp_path / "run", ROOT / "tests/fixtures/format-1", []
    expected = contents(fixtures / "single-finished")["objects"]
    for at in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(fixtures / "single-stopped", out)
        code = in_child(functools.partial(doomed, at))
        seen.append(sorted(formats()))
        assert load_checkpoint(out)["model"]
        if seen[-1] != [1]:
            assert released_job.run(out, "single")[0] == expected
        if code == 0 or 1 not in seen[-1]:
            break
    assert [each for each, _ in itertools.groupby(seen)] == [[1], [1, 2], [2]]
