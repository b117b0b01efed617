"""Whole training scripts, killed and run again: the same bits, or a warning with a fix."""

import contextlib

import pytest

from resume_scripts.runner import SCRIPTS, Crashed, Server, mentions

WITH_FIX = [name for name, script in SCRIPTS.items() if script.has_fix]
WITHOUT_FIX = [name for name in SCRIPTS if name not in WITH_FIX]

TEMPLATE = """
import os, sys, warnings
import torch
from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

def step(batch):
    {step}

trainer = Engine(step, out=sys.argv[1])
trainer.extend(LogReport(), Checkpoint({{"weight": torch.ones(1)}}, trigger=(1, "iteration")))
trainer.run(range(4), max_epochs=3)
"""


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(Server()) as server:
        yield server


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.timm] * ("timm" in name)) for name in names]


def differences(outcome):
    return {each.kill_point: each.differences[:3] for each in outcome.resumes if each.differences}


def test_there_are_sixty_scripts_and_two_in_three_need_no_fix():
    assert len(SCRIPTS) >= 60
    assert len(WITHOUT_FIX) >= 2 * len(WITH_FIX)


def test_a_script_with_a_fix_says_what_its_warning_names():
    assert [name for name, script in SCRIPTS.items() if script.warns] == WITH_FIX


@pytest.mark.slow
@pytest.mark.parametrize("name", cases(SCRIPTS))
def test_no_resume_differs_in_silence(server, name):
    resumes = server.check(SCRIPTS[name].path).resumes
    assert len(resumes) >= 3
    assert [resume for resume in resumes if resume.differences and not resume.warnings] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", cases(WITHOUT_FIX))
def test_a_script_without_hidden_state_is_exact_and_gets_no_warning(server, name):
    outcome = server.check(SCRIPTS[name].path)
    assert differences(outcome) == {}
    assert outcome.all_warnings == []


@pytest.mark.slow
@pytest.mark.parametrize("name", cases(WITH_FIX))
def test_the_warning_names_the_hidden_state(server, name):
    outcome = server.check(SCRIPTS[name].path)
    for path in SCRIPTS[name].warns:
        assert mentions(outcome.all_warnings, path)
        for resume in outcome.resumes:
            assert not resume.differences or mentions(resume.warnings, path)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases(WITH_FIX))
def test_the_fix_makes_the_same_training_exact_and_silent(server, name):
    fixed = server.check(SCRIPTS[name].path, fixed=True)
    assert differences(fixed) == {}
    assert fixed.all_warnings == []
    assert fixed.log_digest == server.check(SCRIPTS[name].path).log_digest


@pytest.mark.slow
def test_the_runner_sees_a_difference_and_passes_over_warnings_of_others(server, tmp_path):
    path = tmp_path / "process_id.py"
    path.write_text(TEMPLATE.format(step="warnings.warn('mine'); return {'pid': os.getpid()}"))
    outcome = server.check(path)
    assert all("run/log[2]['pid']" in resume.differences for resume in outcome.resumes)
    assert outcome.all_warnings == []


@pytest.mark.slow
def test_the_runner_reports_a_crash(server, tmp_path):
    path = tmp_path / "crash.py"
    path.write_text(TEMPLATE.format(step="return 1 / batch"))
    with pytest.raises(Crashed, match="ZeroDivisionError"):
        server.check(path)
