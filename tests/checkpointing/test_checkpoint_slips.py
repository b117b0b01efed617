"""Mistakes in a script with a Checkpoint, and scripts that have changed since it was written."""

import collections
import pathlib
import shutil

import pytest
import torch
from jobs import Job, Samples, bits, contents_of, make_model
from parts import column, echo, idle, read_rows, sgd
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

from stoker import Engine, Events, load_checkpoint, rng
from stoker.checkpointing import manager, sharded
from stoker.extensions import (
    Checkpoint,
    EarlyStopping,
    KeepBest,
    LogReport,
    ProgressBar,
    Schedule,
)


def data():
    return DataLoader(Samples(), batch_size=3)


def run(out, epochs, *extensions, **objects):
    trainer = echo(out=out)
    trainer.extend(*extensions, Checkpoint(objects))
    return trainer.run([1.0], max_epochs=epochs)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        (make_model(), "takes objects by name, not an object of type Sequential"),
        ([make_model()], "takes objects by name"),
        (make_model().state_dict(), "the model itself, not its state_dict"),
        ({"model": make_model().state_dict()}, "object itself, not its state_dict"),
        ({"model": make_model().state_dict}, "object itself, not its state_dict"),
        ({"model": nn.Linear}, "the class Linear"),
        ({"optimizer": sgd().state_dict()}, "object itself, not its state_dict"),
        ({"epoch": 3}, "'epoch' is 3, which has no state_dict.*engine.state"),
        ({0: make_model()}, "names that are strings, not 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_objects_that_cannot_be_saved_are_refused_at_once(objects, message):
    with pytest.raises(TypeError, match=message):
        Checkpoint(objects)


def test_other_arguments_are_checked(tmp_path):
    with pytest.raises(ValueError, match="keep= is 0"):
        Checkpoint({}, keep=0)
    with pytest.raises(TypeError, match="background= is 'no'"):
        Checkpoint({}, background="no")
    with pytest.raises(ValueError, match="the engine has none.*out="):
        idle().extend(Checkpoint({}))
    with pytest.raises(ValueError, match="has a Checkpoint already"):
        idle(out=tmp_path).extend(Checkpoint({}), Checkpoint({}))
    trainer = idle(out=tmp_path)
    trainer.add_event_handler(Events.STARTED, lambda: trainer.extend(Checkpoint({})))
    with pytest.raises(RuntimeError, match="attached before run"):
        trainer.run([0])


@pytest.mark.parametrize(
    "value", [pathlib.Path("a"), collections.defaultdict(list), len, range(3)], ids=repr
)
def test_state_that_could_not_be_loaded_is_an_error_at_the_first_save(tmp_path, value):
    class Holder:
        def state_dict(self):
            return {"fine": 1, "inner": [0, value]}

        def load_state_dict(self, state):
            raise AssertionError

    message = rf"state of 'vocabulary' holds .* {type(value).__name__} at \['inner'\]\[1\]"
    with pytest.raises(TypeError, match=message):
        run(tmp_path, 1, vocabulary=Holder())
    assert not (tmp_path / "checkpoints").exists()


def train(tmp_path, pick, prepare=lambda job: None):
    job = Job(data)
    job.trainer = Engine(job.step, out=tmp_path)
    job.trainer.extend(Checkpoint(pick(job)))
    prepare(job)
    job.run(max_iters=1)


def test_an_optimizer_that_steps_but_was_not_named_is_warned_about_at_the_first_step(tmp_path):
    with pytest.warns(UserWarning, match=r"optimizer \(Adam\) steps but was not given") as caught:
        train(tmp_path, lambda job: {"model": job.model})
    assert len(caught) == 1


def test_so_are_a_model_and_a_scheduler(tmp_path):
    with pytest.warns(UserWarning, match=r"trains 2 parameters .* shape \(1, 4\)"):
        train(tmp_path / "a", lambda job: {"half": job.model[0], "optimizer": job.optimizer})
    with pytest.warns(UserWarning, match="has a scheduler that was not given"):
        train(
            tmp_path / "b",
            lambda job: {"model": job.model, "optimizer": job.optimizer},
            lambda job: StepLR(job.optimizer, 1),
        )


def test_a_bundle_and_an_inner_optimizer_are_no_cause_for_a_warning(tmp_path):
    class Bundle:
        def __init__(self, job):
            self.parts = [job.model, job.optimizer]

        def state_dict(self):
            return [part.state_dict() for part in self.parts]

        def load_state_dict(self, state):
            raise AssertionError

    def solve_inner_problem():
        x = torch.zeros(1, requires_grad=True)
        inner = torch.optim.SGD([x])
        for _ in range(2):
            x.sum().backward()
            inner.step()

    train(
        tmp_path,
        lambda job: {"all": Bundle(job)},
        lambda job: job.trainer.add_event_handler(Events.ITERATION_COMPLETED, solve_inner_problem),
    )
    assert len(load_checkpoint(tmp_path)["all"]) == 2


def test_a_script_that_gained_or_lost_an_extension_resumes_and_says_which(tmp_path):
    run(tmp_path, 1, LogReport(), ProgressBar())
    with pytest.warns(UserWarning) as caught:
        run(tmp_path, 2, LogReport(), EarlyStopping(minimize="loss", patience=3), extra=sgd())
    gained, lost = (str(warning.message) for warning in caught)
    assert "gained 'extra', EarlyStopping(minimize='loss')," in gained
    assert "lost ProgressBar," in lost
    assert column(read_rows(tmp_path / "log"), "epoch") == [1, 2]


def test_extensions_find_their_own_progress_in_any_order(tmp_path):
    def extensions():
        return [
            LogReport(log_name="each"),
            LogReport(log_name="second", trigger=(2, "epoch")),
            KeepBest(make_model(), minimize="loss", filename="low.pt"),
            KeepBest(make_model(), maximize="loss", filename="high.pt"),
        ]

    for epochs, order in ((2, extensions()), (4, extensions()[::-1])):
        trainer = Engine(lambda engine, batch: engine.state.epoch % 3 + 1, out=tmp_path)
        trainer.extend(*order, Checkpoint({}))
        trainer.run([0], max_epochs=epochs)
    assert column(read_rows(tmp_path / "second"), "epoch") == [2, 4]
    assert column(read_rows(tmp_path / "each"), "epoch") == [1, 2, 3, 4]
    assert [monitor.best for monitor in order[:2]] == [3, 1]


def test_settings_come_from_the_script_and_progress_from_the_checkpoint(tmp_path):
    run(tmp_path, 3, EarlyStopping(minimize="loss", patience=9))
    assert run(tmp_path, 20, EarlyStopping(minimize="loss", patience=4)).epoch == 5


def test_optimizers_and_schedulers_are_restored_whole_with_a_warning(tmp_path):
    def script(epochs, lr, gamma):
        optimizer = sgd(lr)
        scheduler = StepLR(optimizer, 1, gamma)
        optimizer.step()
        run(tmp_path, epochs, Schedule(scheduler, (1, "epoch")), optimizer=optimizer)
        return optimizer.param_groups[0]["lr"]

    script(1, 1.0, 0.5)
    assert script(2, 1.0, 0.5) == 0.25
    for epochs in (3, 4):
        with pytest.warns(UserWarning) as caught:
            assert script(epochs, 3.0, 0.1) == 0.5**epochs
        assert "starts 'optimizer' with lr=3.0" in str(caught[0].message)
        assert "began with lr=1.0" in str(caught[0].message)
        assert "Schedule(StepLR) with" in str(caught[1].message)
        assert "gamma=0.1" in str(caught[1].message)


def wider(job):
    job.model[2] = nn.Linear(4, 7)
    return {"model": job.model, "optimizer": job.optimizer}


def with_optimizer(make):
    return lambda job: {"model": job.model, "optimizer": make(list(job.model.parameters()))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (wider, r"(?s)'model' does not fit.*2.weight.*\[1, 4\].*\[7, 4\]"),
        (with_optimizer(torch.optim.SGD), "saved as Adam, and is now SGD"),
        (with_optimizer(lambda p: torch.optim.Adam(p[:2], 0.05)), r"had \[4\] .* have \[2\]"),
        (with_optimizer(lambda p: torch.optim.Adam(p[::-1], 0.05)), "model.0.weight where it now"),
        (lambda job: {"net": job.model, "optimizer": job.optimizer}, r"\['model'\].*\['net'\]"),
    ],
    ids=["shape", "optimizer", "fewer parameters", "order", "name"],
)
@pytest.mark.filterwarnings("ignore:the script starts")
def test_a_resume_that_fails_names_both_values_and_changes_no_file(tmp_path, change, message):
    job = Job(data, tmp_path, trigger=(1, "epoch"))
    job.trainer.extend(LogReport(trigger=(1, "iteration")))
    job.run_until(6, max_epochs=2)
    before = contents_of(tmp_path)

    job = Job(data)
    job.trainer = Engine(job.step, out=tmp_path)
    job.trainer.extend(LogReport(trigger=(1, "iteration")), Checkpoint(change(job)))
    job.trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    with pytest.raises(ValueError, match=message):
        job.run(max_epochs=2)
    assert contents_of(tmp_path) == before


def test_another_precision_is_warned_about(tmp_path):
    run(tmp_path, 1, model=make_model())
    with pytest.warns(UserWarning, match="saved as torch.float32, and is now torch.bfloat16"):
        run(tmp_path, 2, model=make_model().bfloat16())


def test_a_handler_that_the_run_attached_is_missed_aloud(tmp_path):
    def script(epochs):
        trainer = idle(out=tmp_path)
        trainer.extend(Checkpoint({}))
        trainer.add_event_handler(
            Events.EPOCH_COMPLETED(once=1),
            lambda: trainer.add_event_handler(Events.EPOCH_STARTED, data),
        )
        trainer.run([0], max_epochs=epochs)

    script(1)
    with pytest.warns(UserWarning, match="had attached data on EPOCH_STARTED"):
        script(2)


@pytest.fixture
def group(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def compiled(model):
    return torch.compile(model, backend="eager")


def partly_compiled(model):
    return nn.Sequential(compiled(model[0]), *model[1:])


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("wrap", [compiled, partly_compiled, DistributedDataParallel])
def test_a_model_saved_wrapped_loads_bare_and_the_reverse(tmp_path, wrap):
    for stop, wrapper in ((2, wrap), (5, None), (None, wrap)):
        job = Job(data)
        bare = job.model
        job.model = wrapper(bare) if wrapper else bare
        job.trainer = Engine(job.step, out=tmp_path)
        objects = {"model": job.model, "optimizer": job.optimizer}
        job.trainer.extend(Checkpoint(objects, trigger=(1, "iteration")))
        if stop:
            job.run_until(stop, max_epochs=2)
    job.run(max_epochs=2)
    assert bits(bare) == Job(data).plain_loop(2)
    assert list(load_checkpoint(tmp_path)["model"]) == list(bits(bare))


def test_a_compiled_step_that_holds_the_optimizer_is_not_disturbed(tmp_path):
    job = Job(data, tmp_path)
    job.optimizer.step = torch.compile(job.optimizer.step, backend="eager")
    weights = job.run()
    plain = Job(data)
    plain.optimizer.step = torch.compile(plain.optimizer.step, backend="eager")
    assert weights == plain.plain_loop(1)


def test_a_resume_deletes_no_file_but_its_own_from_the_lost_stretch(tmp_path):
    run(tmp_path, 1, KeepBest(make_model(), minimize="loss"), LogReport(log_name="log_{epoch}"))
    for name in ("mine.pt", "log_2024"):
        (tmp_path / name).write_text("the user's")
    best = (tmp_path / "best.pt").read_bytes()
    with pytest.warns(UserWarning, match="the script has"):
        run(
            tmp_path,
            2,
            KeepBest(make_model(), maximize="loss"),
            KeepBest(make_model(), maximize="loss", filename="mine.pt"),
            LogReport(log_name="log_{epoch}"),
        )
    moved = {path.name: content for path, content in contents_of(tmp_path / "earlier").items()}
    assert moved == {"best.pt": best, "mine.pt": b"the user's", "log_2024": b"the user's"}


def test_another_optimizers_scheduler_is_no_excuse(tmp_path):
    other = sgd()
    with pytest.warns(UserWarning, match="has a scheduler that was not given"):
        train(
            tmp_path,
            lambda job: {"m": job.model, "o": job.optimizer, "other's": StepLR(other, 1)},
            lambda job: StepLR(job.optimizer, 1),
        )


def test_torchs_plateau_scheduler_is_missed_at_the_first_save(tmp_path):
    job = Job(data, tmp_path)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(job.optimizer)
    job.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: plateau.step(1.0))
    with pytest.warns(UserWarning, match='plateau is a ReduceLROnPlateau.*"plateau": plateau'):
        job.run(max_iters=1)


def test_a_wrapper_that_leaves_its_optimizers_state_out_is_warned_about(tmp_path):
    def wrapped(job):
        wrapper = torch.optim.Optimizer(job.model.parameters(), {})
        wrapper.base = job.optimizer
        return {"model": job.model, "optimizer": wrapper}

    with pytest.warns(UserWarning, match=r"optimizer \(Adam\) steps but was not given"):
        train(tmp_path, wrapped)


def test_a_named_tensor_of_another_shape_is_refused_with_both_shapes(tmp_path):
    run(tmp_path, 1, queue=torch.zeros(2))
    with pytest.raises(ValueError, match=r"'queue' does not fit.*was \(2,\), and is now \(3,\)"):
        run(tmp_path, 2, queue=torch.zeros(3))


def test_a_tensor_of_a_class_that_needs_code_to_load_is_refused(tmp_path):
    class Tagged(torch.Tensor):
        pass

    with pytest.raises(TypeError, match="state of 'weights' holds an object of type Tagged"):
        run(tmp_path, 1, weights=torch.zeros(2).as_subclass(Tagged))


def test_an_unnamed_module_that_cannot_be_saved_warns_once_and_ends_no_run(tmp_path):
    class WithPath(nn.Linear):
        def get_extra_state(self):
            return pathlib.Path("a")

    trainer = idle(out=tmp_path)
    trainer.state.head = WithPath(1, 1)
    trainer.extend(Checkpoint({}))
    with pytest.warns(UserWarning, match="state.head cannot be saved.*ignore=") as caught:
        trainer.run([0], max_epochs=2)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "checkpoints").touch()
    with pytest.raises(NotADirectoryError, match="checkpoints is a file, where Checkpoint keeps"):
        run(tmp_path, 1)


def test_an_interrupted_run_does_not_go_on_after_another_has_used_its_folder(tmp_path):
    trainer = echo(out=tmp_path)
    trainer.extend(Checkpoint({}))
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), trainer.interrupt)
    trainer.run([1.0], max_epochs=3)
    run(tmp_path, 3)
    with pytest.raises(RuntimeError, match="while this one was interrupted. Build a new engine"):
        trainer.run()


def test_checkpoints_that_vanish_as_a_run_starts_are_not_taken_for_a_fresh_run(
    tmp_path, monkeypatch
):
    run(tmp_path, 1)
    folder = tmp_path / "checkpoints"
    monkeypatch.setattr(manager, "check_handlers", lambda engine: shutil.rmtree(folder))
    with pytest.raises(RuntimeError, match="were deleted as the run started. Put them back"):
        run(tmp_path, 2)


def test_a_resume_without_the_runs_accelerator_says_so(tmp_path, monkeypatch):
    states = rng.global_rng_state() | {"cuda:99": torch.zeros(8, dtype=torch.uint8)}
    with monkeypatch.context() as patch:
        patch.setattr(rng, "global_rng_state", lambda: states)
        run(tmp_path, 1)
    with pytest.warns(UserWarning, match="RNG state of cuda:99, which this machine lacks"):
        run(tmp_path, 2)


def test_shards_that_leave_a_gap_are_an_error_and_no_random_values():
    shards = {"0": [{"offsets": [0], "shape": [2], "values": torch.ones(2)}]}
    with pytest.raises(RuntimeError, match="shards do not add up"):
        sharded.fill({"0": torch.empty(4)}, [(shards, lambda values: values)])


def with_set_data(out, epochs, again=None, **options):
    trainer = echo(out=out)
    trainer.extend(Checkpoint({}, **options))
    trainer.add_event_handler(Events.EPOCH_STARTED(once=1), lambda: trainer.set_data([2.0]))
    trainer.add_event_handler(Events.STARTED, lambda: again and trainer.set_data(again))
    return trainer.run([1.0], max_epochs=epochs).batch


def test_a_resume_after_set_data_names_the_handler_that_makes_it_exact(tmp_path):
    for name in "ab":
        with_set_data(tmp_path / name, 1)
    with pytest.warns(UserWarning, match="called set_data, which a STARTED handler must repeat"):
        assert with_set_data(tmp_path / "a", 2) == 1.0
    assert with_set_data(tmp_path / "b", 2, again=[2.0]) == 2.0


def test_a_finished_run_that_had_called_set_data_is_not_taken_for_another_script(tmp_path):
    with_set_data(tmp_path, 1)
    with_set_data(tmp_path, 1)


def test_the_data_that_a_handler_sets_on_a_resume_is_compared_with_the_runs(tmp_path, capsys):
    with_set_data(tmp_path, 1)
    with pytest.warns(UserWarning, match=r"data\[0\] was 2.0, and is now 3.0"):
        with_set_data(tmp_path, 2, again=[3.0])
    assert with_set_data(tmp_path, 3, again=[4.0], allow_changes=True) == 4.0
    assert "data[0] was 3.0, and is now 4.0" in capsys.readouterr().err
