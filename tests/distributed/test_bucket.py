"""Two torchrun agents that have only a bucket in common. Functions without `test_` run on each."""

import os
import shutil
import signal

import pytest
from ranks import command_for, launch_on_two_nodes, outputs_of, two_nodes
from stored_job import results_in, script
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from stoker import Events, load_checkpoint

WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
}
CASES = [(kind, background) for kind in WRAPPERS for background in (False, True)]


def job(out, kind, background, **options):
    return script(out, all_sinks=True, wrap=WRAPPERS[kind], background=background, **options)


def url_of(kind, background):
    return f"{os.environ['RUNS']}-{kind}-{background}"


def killed(out, rank):
    """A process dies once, so all cases but the last end with an exception in its place."""
    for case in CASES[:-1]:
        job(url_of(*case), *case, killed_at=3)[1]()
    trainer, run = job(url_of(*CASES[-1]), *CASES[-1])

    @trainer.on(Events.ITERATION_STARTED(once=4))
    def die():
        trainer.loop.hook.wait(trainer)
        signal.raise_signal(signal.SIGKILL)

    run()


def resumed(out, rank):
    results = {}
    for case in CASES:
        trainer, run = job(url_of(*case), *case)
        results[case] = run(), trainer.run_record.start, results_in(trainer.out, all_sinks=True)
    return results


def unbroken(out, rank):
    return {kind: job(out / kind, kind, False)[1]() for kind in WRAPPERS}


def failing(out, rank):
    """Only rank 1's files are refused."""
    trainer, run = job(f"{os.environ['RUNS']}-refused", "fsdp", False)
    with pytest.raises((OSError, RuntimeError)) as caught:
        run()
    return str(caught.value), trainer.state.iteration


def test_killed_and_started_on_empty_machines_they_end_as_on_one_disk(tmp_path, url, proxy, bucket):
    env = {"RUNS": url, "TMPDIR": "."}
    agents = two_nodes(tmp_path / "first", *command_for(tmp_path, [killed]), env=env)
    assert "SIGKILL" in "".join(outputs_of(agents))
    shutil.rmtree(tmp_path / "first")

    proxy.fault = lambda method, path: (
        "refuse" if method == "PUT" and "refused" in path and "shards-1" in path else None
    )
    ran = launch_on_two_nodes(tmp_path, resumed, unbroken, failing, env=env)
    for kind, background in CASES:
        weights = ran["unbroken"][0][kind]
        files = results_in(tmp_path / "unbroken" / kind, all_sinks=True)
        assert [each[kind, background] for each in ran["resumed"]] == [
            (weights, "resumed", files)
        ] * 2
        place = f"{url}-{kind}-{background}"
        bucket.get(place, str(copy := tmp_path / f"{kind}-{background}"), recursive=True)
        assert results_in(copy, all_sinks=True) == files
        for saved in (load_checkpoint(place)["model"], load_checkpoint(copy)["model"]):
            assert [each.numpy().tobytes() for each in saved.values()] == list(weights.values())

    for message, iteration in ran["failing"]:
        assert "could not write" in message and "shards-1" in message and iteration == 2
    assert not bucket.glob(f"{url}-refused/checkpoints/*/manifest.json")
