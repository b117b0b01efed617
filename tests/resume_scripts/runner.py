"""Kills training scripts, runs them again, and compares the results with an unbroken run's.

    python tests/resume_scripts/runner.py [NAME...]

prints a verdict for each script in `scripts/`. A script takes its folder as its one argument.
One whose state no checkpoint holds says so in comments:

    # warns: NAME       A warning must contain this name, the last of the state's path.
    # fix: OLD -> NEW   The fixed script has NEW wherever this one has OLD.
    # fix: LINE         The fixed script has this line here.

The libraries are imported once, and each run is a fork of that process.
"""

import contextlib
import gc
import hashlib
import importlib
import inspect
import itertools
import json
import multiprocessing
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().with_name("scripts")
SECONDS_PER_RUN = 120
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
SLOW_IMPORTS = (
    "torch._dynamo",
    "torch.utils.tensorboard",
    "torchdata.stateful_dataloader",
    "ignite.handlers",
    "torchmetrics",
    "omegaconf",
    "datasets",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
    "peft",
)


@dataclass(frozen=True)
class Script:
    path: Path

    @property
    def warns(self):
        return re.findall(r"^ *# warns: (\w+)$", self.path.read_text(), re.M)

    @property
    def has_fix(self):
        return "# fix: " in self.path.read_text()

    def fixed_source(self):
        source = self.path.read_text()
        replacement = re.compile(r"^ *# fix: (.+) -> (.+)\n", re.M)
        replacements = replacement.findall(source)
        source = replacement.sub("", source)
        for old, new in replacements:
            if old not in source:
                raise ValueError(f"the fix of {self.path.name} replaces {old!r}, which it lacks")
            source = source.replace(old, new)
        return source.replace("# fix: ", "")


SCRIPTS = {path.stem: Script(path) for path in sorted(FOLDER.glob("*.py")) if path.stem != "toy"}


@dataclass
class Resume:
    kill_point: str
    warnings: list[str]
    """Stoker's, from the killed run and the one after it."""
    differences: list[str]


@dataclass
class Outcome:
    warnings: list[str]
    """Stoker's, from the unbroken run."""
    log_digest: str
    resumes: list[Resume]

    @property
    def all_warnings(self):
        later = (text for resume in self.resumes for text in resume.warnings)
        return list(dict.fromkeys([*self.warnings, *later]))


class Crashed(Exception):
    """A run did not end as it should have."""


# In the process of one run.


def record(kind, value):
    with open(os.environ["RESUME_RECORD"], "a") as file:
        print(json.dumps([kind, value]), file=file)


def record_step_or_die(engine):
    """Every run has this handler, and it holds no state, so it gives a resume nothing to notice."""
    step = [os.path.relpath(engine.out), engine.state.epoch, engine.state.iteration]
    if json.dumps(step) == os.environ["RESUME_KILL_AT"]:
        os.kill(os.getpid(), signal.SIGKILL)
    record("step", step)


def watch_engines():
    from stoker import Engine, Events

    plain_run = Engine.run

    def run(engine, *args, **kwargs):
        if engine.out is not None and not engine.has_event_handler(record_step_or_die):
            engine.add_event_handler(Events.ITERATION_COMPLETED, record_step_or_die)
        return plain_run(engine, *args, **kwargs)

    Engine.run = run


def watch_warnings():
    import stoker

    def show(message, *details):
        # A warning's own file name is the script's, so the stack has to tell whose it is.
        frame = inspect.currentframe().f_back
        while frame.f_globals["__name__"] in ("warnings", "_py_warnings"):
            frame = frame.f_back
        if Path(frame.f_code.co_filename).is_relative_to(Path(stoker.__file__).parent):
            record("warning", str(message))

    warnings.simplefilter("always")
    warnings.showwarning = show


def execute(path, folder, kill_at):
    import numpy as np
    import torch

    os.setpgid(0, 0)
    signal.alarm(SECONDS_PER_RUN)
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(RESUME_RECORD=str(folder / "record"), RESUME_KILL_AT=json.dumps(kill_at))
    # Forks would otherwise share these streams, and a script without a seed would repeat itself.
    torch.default_generator.seed()
    np.random.seed()
    os.fsync = lambda descriptor: None  # It is slow, and only a power cut needs it.
    watch_engines()
    watch_warnings()
    sys.argv = [str(path), "run"]
    sys.path[0] = str(path.parent)
    runpy.run_path(str(path), run_name="__main__")


# In the process that forks the runs.


@contextlib.contextmanager
def prepared():
    """Imports the libraries, with their caches in a folder that is deleted afterwards."""
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(ENVIRONMENT, HF_HOME=home)
        multiprocessing.set_start_method("fork")
        gc.disable()
        for name in (*SLOW_IMPORTS, "stoker"):
            with contextlib.suppress(ImportError):  # The scripts that need it will say so.
                importlib.import_module(name)
        gc.freeze()
        gc.enable()
        yield


def run_script(path, folder, kill_at=None):
    """Returns the steps that the run took, and Stoker's warnings."""
    folder.mkdir(exist_ok=True)
    (folder / "record").write_text("")
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            execute(path, folder, kill_at)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # Its loader's workers.
    expected = -signal.SIGKILL if kill_at else 0
    if status != expected:
        output = (folder / "output").read_text(errors="replace")[-3000:]
        raise Crashed(f"{folder.name}: exit status {status}, not {int(expected)}\n{output}")
    records = [json.loads(line) for line in (folder / "record").read_text().splitlines()]
    steps = [value for kind, value in records if kind == "step"]
    return steps, [value for kind, value in records if kind == "warning"]


def kill_points(steps):
    """The step to die in, before it is saved, for each place that a run is to resume from."""
    epochs = [list(epoch) for _, epoch in itertools.groupby(steps, key=lambda step: step[:2])]
    first, second, last = epochs[0], epochs[1], epochs[-1]
    return {
        "mid first epoch": first[len(first) * 3 // 4],
        "end of first epoch": second[0],
        "mid last epoch": last[len(last) // 2],
    }


def leaves(value, path):
    """Each value inside this one by its path, in a form that is equal only for equal bits."""
    import numpy as np
    import torch

    if isinstance(value, torch.Tensor):
        bits = value.detach().to_dense().flatten().contiguous().view(torch.uint8)
        yield path, (value.dtype, value.shape, bits.numpy().tobytes())
    elif isinstance(value, np.ndarray):
        yield path, (value.dtype, value.shape, value.tobytes())
    elif isinstance(value, Mapping | list | tuple | deque):
        yield path, len(value)
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, set | frozenset):
        yield path, sorted(map(repr, value))
    elif hasattr(value, "__dict__"):
        yield from leaves(vars(value), path)
    else:
        yield path, repr(value)


def read_rows(out):
    rows = json.loads((out / "log").read_text())
    return [{key: row[key] for key in sorted(row) if key != "elapsed_time"} for row in rows]


def read_results(folder, outs):
    import torch

    from stoker import load_checkpoint

    results = {}
    for out in outs:
        results.update(leaves(load_checkpoint(folder / out), f"{out}/checkpoint"))
        results.update(leaves(read_rows(folder / out), f"{out}/log"))
        if (best := folder / out / "best.pt").exists():
            results.update(leaves(torch.load(best, weights_only=True), f"{out}/best.pt"))
    return results


def check(path):
    """Runs the script unbroken, and then killed and resumed at each kill point."""
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = Path(scratch, "unbroken")
        steps, unbroken_warnings = run_script(path, unbroken)
        outs = sorted({out for out, _, _ in steps})
        expected = read_results(unbroken, outs)
        resumes = []
        for kill_point, step in kill_points(steps).items():
            folder = Path(scratch, kill_point)
            _, before = run_script(path, folder, kill_at=step)
            later_steps, after = run_script(path, folder)
            if later_steps[:1] == steps[:1]:  # That would be exact too, and show nothing.
                raise Crashed(f"{kill_point}: the run started again from its first step")
            found = read_results(folder, outs)
            differences = [key for key in expected | found if expected.get(key) != found.get(key)]
            resumes.append(Resume(kill_point, before + after, differences))
        logs = json.dumps([read_rows(unbroken / out) for out in outs])
    return Outcome(unbroken_warnings, hashlib.sha256(logs.encode()).hexdigest(), resumes)


def check_fixed(path):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(FOLDER / "toy.py", scratch)
        fixed = Path(scratch, path.name)
        fixed.write_text(Script(path).fixed_source())
        return check(fixed)


def serve():
    """Answers each line of the input, a script's path and whether to fix it, with a line."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with prepared():
        for line in sys.stdin:
            path, fixed = json.loads(line)
            try:
                answer = asdict((check_fixed if fixed else check)(Path(path)))
            except Exception:
                answer = {"error": traceback.format_exc()}
            print(json.dumps(answer), file=answers, flush=True)


class Server:
    """Checks scripts from another process, which has none of a test run's threads or patches."""

    def __init__(self):
        command = [sys.executable, __file__, "--serve"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.answers = {}

    def check(self, path, fixed=False):
        request = json.dumps([str(path), fixed])
        if request not in self.answers:
            print(request, file=self.process.stdin, flush=True)
            self.answers[request] = json.loads(self.process.stdout.readline())
        answer = self.answers[request]
        if "error" in answer:
            raise Crashed(answer["error"])
        return Outcome(**answer | {"resumes": [Resume(**resume) for resume in answer["resumes"]]})

    def close(self):
        self.process.communicate()


# The command line.


def mentions(texts, name):
    return any(re.search(rf"\b{name}\b", text) for text in texts)


def judge(script, fixed):
    """A verdict, whether it is the one that the script should get, and lines of detail."""
    try:
        outcome = (check_fixed if fixed else check)(script.path)
    except Crashed as error:
        return "crashed", False, str(error).splitlines()
    except Exception:
        return "crashed", False, traceback.format_exc().splitlines()
    different = [resume for resume in outcome.resumes if resume.differences]
    details = [f"{resume.kill_point}: {resume.differences[0]} differs" for resume in different]
    details += outcome.all_warnings
    if not all(resume.warnings for resume in different):
        return "SILENTLY DIFFERENT", False, details
    if fixed or not script.has_fix:
        return "warned" if details else "exact", not details, details
    heard = [resume.warnings for resume in different] or [outcome.all_warnings]
    is_named = all(mentions(texts, name) for texts in heard for name in script.warns)
    return "warned" if details else "exact", is_named, details


def main(names):
    if unknown := sorted(set(names) - set(SCRIPTS)):
        sys.exit(f"{FOLDER} has no script named {', '.join(unknown)}")
    totals = {"as written": Counter(), "with the fix": Counter()}
    unexpected = []
    with prepared():
        for name in names or SCRIPTS:
            script = SCRIPTS[name]
            for fixed in (False, True) if script.has_fix else (False,):
                verdict, is_expected, details = judge(script, fixed)
                totals["with the fix" if fixed else "as written"][verdict] += 1
                label = f"{name} (fixed)" if fixed else name
                line = f"{label:40} {verdict}"
                if not is_expected:
                    unexpected.append(label)
                    should_warn = script.has_fix and not fixed
                    wanted = f"a warning of {', '.join(script.warns)}" if should_warn else "exact"
                    line += f"  <- expected {wanted}"
                print(line, *details, sep="\n    ", flush=True)
    for title, counts in totals.items():
        if counts:
            listed = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
            print(f"{counts.total()} {title}: {listed}")
    print(f"{len(unexpected)} not as expected", *unexpected, sep=", ")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(serve() if sys.argv[1:] == ["--serve"] else main(sys.argv[1:]))
