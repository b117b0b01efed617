"""The ready-made steps under DDP and FSDP2. One start of two real processes runs all the cases."""

import json
import subprocess
import sys

import pytest
import supervised_job

TORCHRUN = (
    "-m torch.distributed.run --nnodes=1 --nproc-per-node=2 --rdzv-backend=c10d "
    "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, *TORCHRUN.split(), supervised_job.__file__, folder]
    with subprocess.Popen(command) as launcher:
        try:
            assert launcher.wait(timeout=600) == 0
        finally:
            launcher.terminate()  # It then ends its workers, which a kill would leave behind.
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", supervised_job.CASES)
def test_on_two_ranks(case, outcomes):
    for outcome in outcomes:
        assert outcome[case] == "passed", outcome[case]
