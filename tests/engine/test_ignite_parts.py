"""Ignite's own metrics, schedulers, handlers and loggers work on Stoker's engine as on theirs."""

import io
import logging

import ignite.engine
import pytest
import torch
from ignite import handlers, metrics
from ignite.handlers import logger_utils
from ignite.handlers.fbresearch_logger import FBResearchLogger
from ignite.handlers.tensorboard_logger import TensorboardLogger
from parts import column, idle
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy

import stoker
from stoker.extensions import Evaluate, LogReport


class Job:
    def __init__(self, library):
        torch.manual_seed(0)
        self.events = library.Events
        self.data = [(torch.randn(size, 4), torch.randint(3, (size,))) for size in (8, 8, 8, 3)]
        self.model = torch.nn.Linear(4, 3)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.trainer = library.Engine(self.train)
        self.evaluator = library.Engine(lambda engine, batch: (self.model(batch[0]), batch[1]))

    def train(self, engine, batch):
        self.optimizer.zero_grad()
        loss = cross_entropy(self.model(batch[0]), batch[1])
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def run(self, epochs=3):
        return self.trainer.run(self.data, max_epochs=epochs)

    def weights(self):
        return self.model.weight.tolist()


def with_metrics(job, folder):
    precision, recall = metrics.Precision(average=False), metrics.Recall(average=False)
    (2 * precision * recall / (precision + recall + 1e-9)).mean().attach(job.evaluator, "f1")
    metrics.Accuracy().attach(job.evaluator, "accuracy")
    metrics.Loss(cross_entropy).attach(job.evaluator, "loss")
    metrics.Accuracy().attach(job.evaluator, "some", metrics.metric.BatchFiltered(every=2))
    detached = metrics.Accuracy()
    detached.attach(job.evaluator, "detached")
    detached.detach(job.evaluator)
    return job.evaluator.run(job.data).metrics


def with_running_average(job, folder):
    metrics.RunningAverage(output_transform=lambda loss: loss).attach(job.trainer, "loss")
    seen = []
    job.trainer.add_event_handler(
        job.events.EPOCH_COMPLETED, lambda engine: seen.append(engine.state.metrics["loss"])
    )
    return seen, job.run().metrics


def with_schedulers(job, folder):
    cosine = handlers.CosineAnnealingScheduler(job.optimizer, "lr", 0.1, 0.01, 5, save_history=True)
    warmed = handlers.create_lr_scheduler_with_warmup(cosine, 0.0, 3, save_history=True)
    job.trainer.add_event_handler(job.events.ITERATION_STARTED, warmed)
    handlers.ExpStateScheduler(1.0, 0.5, "beta", create_new=True).attach(
        job.trainer, ignite.engine.Events.EPOCH_COMPLETED(every=2) | ignite.engine.Events.COMPLETED
    )
    state = job.run()
    return state.param_history, state.beta, job.weights()


def with_checkpoint(job, folder):
    objects = {"model": job.model, "trainer": job.trainer}
    step = handlers.global_step_from_engine(job.trainer)
    saver = handlers.Checkpoint(objects, str(folder), n_saved=2, global_step_transform=step)
    job.trainer.add_event_handler(job.events.EPOCH_COMPLETED, saver)
    job.run()
    handlers.Checkpoint.load_objects(objects, folder / "checkpoint_2.pt")
    return job.run(5).iteration, sorted(path.name for path in folder.iterdir()), job.weights()


def with_ema(job, folder):
    ema = handlers.EMAHandler(job.model, momentum=0.2)
    ema.attach(job.trainer, event=job.events.ITERATION_COMPLETED(every=2))
    job.run()
    return ema.ema_model.weight.tolist()


def with_progress_bar(job, folder):
    text = io.StringIO()
    bar = handlers.ProgressBar(persist=True, bar_format="{desc}{n}/{total}{postfix}", file=text)
    bar.attach(job.trainer, output_transform=lambda loss: {"loss": loss})
    job.run()
    return [line.split("\r")[-1].strip() for line in text.getvalue().split("\n")]


def with_tensorboard(job, folder):
    with TensorboardLogger(log_dir=str(folder)) as logger:
        every_third = job.events.ITERATION_COMPLETED(every=3)
        logger.attach_output_handler(job.trainer, every_third, "train", output_transform=float)
        logger.attach_opt_params_handler(job.trainer, job.events.EPOCH_STARTED, job.optimizer)
        job.run()
    read = EventAccumulator(str(folder)).Reload()
    return {tag: [(e.step, e.value) for e in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def with_text_logger(job, folder):
    text, logger = io.StringIO(), logging.Logger("job")
    logger.addHandler(logging.StreamHandler(text))
    FBResearchLogger(logger).attach(job.trainer, "train", every=2)
    job.run()
    return [line.split(":")[0] for line in text.getvalue().splitlines()]


def with_small_handlers(job, folder):
    timer = handlers.Timer().attach(job.trainer, step=job.events.ITERATION_COMPLETED)
    store = handlers.EpochOutputStore()
    store.attach(job.trainer, "outputs")
    job.data[2][0].fill_(float("nan"))
    job.trainer.add_event_handler(job.events.ITERATION_COMPLETED, handlers.TerminateOnNan())
    return job.run().iteration, timer.step_count, store.data[:2]


def with_ready_made_step(job, folder):
    step = ignite.engine.supervised_training_step(job.model, job.optimizer, cross_entropy)
    job.trainer = type(job.trainer)(step)
    metrics.Accuracy().attach(job.evaluator, "accuracy")
    job.trainer.add_event_handler(job.events.EPOCH_COMPLETED, lambda: job.evaluator.run(job.data))
    evaluators = {"val": job.evaluator}
    logger = logger_utils.setup_tb_logging(str(folder), job.trainer, None, evaluators)
    job.run()
    logger.close()
    return [e.value for e in EventAccumulator(str(folder)).Reload().Scalars("val/accuracy")]


def with_lr_finder(job, folder):
    finder = handlers.FastaiLRFinder()
    objects = {"model": job.model, "optimizer": job.optimizer}
    with finder.attach(job.trainer, objects, num_iter=10, end_lr=0.5) as trainer:
        trainer.run(job.data)
    return finder.get_results(), job.weights()


@pytest.mark.filterwarnings("ignore:::ignite", "ignore::tqdm.TqdmWarning")
@pytest.mark.parametrize(
    "use", [value for name, value in dict(vars()).items() if name[:5] == "with_"]
)
def test_ignites_parts_give_the_same_results(use, tmp_path):
    results = []
    for library in (ignite.engine, stoker):
        folder = tmp_path / library.__name__
        folder.mkdir()
        results.append(use(Job(library), folder))
    assert results[0]
    assert results[1] == results[0]


def test_evaluate_reports_ignites_metrics():
    job, log = Job(stoker), LogReport(log_name=None)
    metrics.Accuracy().attach(job.evaluator, "accuracy")
    metrics.ConfusionMatrix(3).attach(job.evaluator, "confusion")
    job.trainer.extend(Evaluate(job.model, job.evaluator, job.data), log)
    state = job.run(1)

    right = sum((job.model(x).argmax(1) == y).sum().item() for x, y in job.data)
    assert column(log.log, "val/accuracy") == [right / 27]
    assert state.metrics["val/confusion"].trace() == right
    assert "val/confusion" not in log.log[0]


def test_stokers_events_work_on_ignites_side_too():
    assert {ignite.engine.Events.STARTED: 1}[stoker.Events.STARTED(every=2)] == 1
    assert ignite.engine.Events.STARTED == stoker.Events.STARTED != ignite.engine.Events.COMPLETED
    assert [(e.name, e.value) for e in stoker.Events] == [
        (e.name, e.value) for e in ignite.engine.Events
    ]


@pytest.mark.parametrize(
    ("attach", "error"),
    [
        (lambda e: handlers.EarlyStopping(1, lambda e: 0, e), TypeError),
        (lambda e: handlers.BasicTimeProfiler().attach(e), TypeError),
        (lambda e: handlers.HandlersTimeProfiler().attach(e), TypeError),
        (lambda e: logger_utils._setup_logging(None, e, None, e, 1), TypeError),
        (lambda e: handlers.base_logger.BaseLogger.attach(None, e, print, "own"), RuntimeError),
        (lambda e: ignite.engine.Events.STARTED | stoker.Events.COMPLETED, TypeError),
        (
            lambda e: handlers.base_logger.BaseLogger.attach(
                None, e, print, stoker.Events.STARTED | stoker.Events.COMPLETED
            ),
            RuntimeError,
        ),
    ],
)
def test_what_the_docs_list_as_refused_is_refused(attach, error):
    with pytest.raises(error):
        attach(idle())


def test_a_default_that_holds_an_engine_of_ignites_is_not_displaced():
    trainer, other, seen = idle(), ignite.engine.Engine(lambda engine, batch: None), []
    trainer.add_event_handler((1, "epoch"), lambda evaluator=other: seen.append(evaluator))
    trainer.run([0])
    assert seen == [other]
