"""A real Slurm cluster of one node on 127.0.0.1. All its files are in one folder."""

import getpass
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ranks import ROOT, free_port

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES MaxTime=INFINITE
"""


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.1)
    return result


class Cluster:
    def __init__(self, folder):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        self.environment = inherited | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.folder = folder
        (folder / "examples").symlink_to(ROOT / "examples")

    def run(self, *command):
        """In a folder that has the examples, as a checkout does."""
        options = {"capture_output": True, "text": True, "timeout": 300}
        result = subprocess.run(
            list(map(str, command)), cwd=self.folder, env=self.environment, **options
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def job(self, number):
        """Its fields, such as `JobState`."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", number)))

    def ended(self, number):
        """Waits for its last turn. Returns its fields, and the output of all its turns."""
        wait_for(lambda: not self.run("squeue", "--noheader", f"--jobs={number}"), 600)
        return self.job(number), self.output(number)

    def output(self, number):
        path = self.folder / f"slurm-{number}.out"
        return path.read_text() if path.exists() else ""


@contextmanager
def running_cluster(folder):
    cluster, key = Cluster(folder), folder / "munge.key"
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    settings = {"folder": folder, "user": getpass.getuser(), "ports": [free_port(), free_port()]}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(**settings))
    for name in ("state", "spool"):
        (folder / name).mkdir()

    with ExitStack() as stack:

        def start(*command):
            log = stack.enter_context(open(folder / f"{command[0]}.out", "w"))
            daemon = subprocess.Popen(command, env=cluster.environment, stdout=log, stderr=log)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        # --force accepts a folder that other users cannot enter.
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_for(lambda: cluster.run("sinfo", "--noheader", "--format=%t") == "idle\n", 60)
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--partition=all")
            wait_for(lambda: not cluster.run("squeue", "--noheader"))
