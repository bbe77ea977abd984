"""A Slurm cluster of each test's own: two nodes, whose GPUs are only names."""

import re
import time

from support import EXAMPLES, IS_ROOT, LONGER, SECRET, LauncherTest, lacking, need

SCRIPT = EXAMPLES / "clusters/train.sbatch"
NODES = ["node1", "node2"]
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
GresTypes=gpu
NodeName=DEFAULT CPUs=16 Gres=gpu:4
NodeName=node[1-2] NodeAddr=127.0.0.1,127.0.0.1 Port=[6821-6822]
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(box):
    need("slurmctld", "slurmd", "srun", "sbatch", "scancel", "scontrol", "sinfo", "ss")
    if not IS_ROOT:
        lacking("Slurm's daemons need root")
    folder = box.folder
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    box.env["SLURM_CONF"] = str(folder / "slurm.conf")
    # Slurm counts only the GPUs that have a file.
    for gpu in range(4):
        (folder / f"gpu{gpu}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    # Tasks find the coordinator by its node's name. Only the sandbox sees this mount.
    (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(NODES)}\n")
    box.ask("mount", "--no-mtab", "--bind", folder / "hosts", "/etc/hosts")

    box.start("slurmctld", ["slurmctld", "-D"])
    box.wait_for("slurmctld", lambda: box.ask("ss", "-Hltn"))
    for node in NODES:
        box.start(node, ["slurmd", "-D", "-N", node])
    box.wait_for("idle nodes", lambda: box.ask("sinfo", "-h", "-o", "%D %t") == "2 idle")


class Slurm(LauncherTest):
    def setUp(self):
        super().setUp()
        start_slurm(self.box)

    def srun(self, options, *more):
        return self.box.start("srun", ["srun", *options, "trainer", *self.arguments, *more], SECRET)

    def sbatch(self, *words):
        self.job = self.box.ask("sbatch", "--parsable", "--output=job.log", *words)

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.box.ask("scontrol", "show", "job", self.job))[1]

    def assert_job(self, state, restarts):
        """Once it has stopped running."""
        busy = "RUNNING", "SIGNALING", "COMPLETING", "REQUEUED"
        self.box.wait_for(state, lambda: self.field("JobState") not in busy)
        found = self.field("JobState"), int(self.field("Restarts"))
        self.assertEqual(found, (state, restarts), self.box.logs())

    def wait_for_start(self):
        self.box.wait_for("the job to start", lambda: self.field("JobState") != "PENDING")

    def restart_now(self):
        """Instead of in two minutes. A node refuses a job in the second that it ended it in."""
        time.sleep(1)
        self.box.ask("scontrol", "update", f"JobId={self.job}", "StartTime=now")
        self.wait_for_start()

    def test_three_tasks_on_one_node(self):
        self.assert_exit(0, self.srun(["-N1", "-n3"]))
        self.assert_trained(nodes=3, ranks=3)

    def test_one_task_of_two_ranks(self):
        self.assert_exit(0, self.srun(["-n1"], "--ranks", "2"))
        self.assert_trained(nodes=1, ranks=2)

    def test_a_task_of_two_ranks_on_each_node(self):
        self.assert_exit(0, self.srun(["-N2", "--ntasks-per-node=1"], "--ranks", "2"))
        self.assert_trained(nodes=2, ranks=4)

    def test_without_srun_a_batch_script_of_three_tasks_trains_alone(self):
        (self.box.folder / "alone.sh").write_text('#!/bin/sh\ntrainer "$@"\n')
        self.sbatch("-n3", "alone.sh", *self.arguments)
        self.wait_for_start()
        self.assert_job("COMPLETED", restarts=0)
        self.assert_trained(nodes=1, ranks=1)

    def test_the_script_resumes_after_the_warning_and_after_preemption(self):
        self.sbatch("--ntasks-per-node=2", SCRIPT, *self.arguments, *LONGER)
        self.wait_for_steps()
        # Slurm looks at time limits only twice a minute, so this sends what the script asks for.
        shell, name = re.search(r"^#SBATCH --signal=(B:)?(\w+)@", SCRIPT.read_text(), re.M).groups()
        self.box.ask("scancel", f"--signal={name}", *(["--batch"] if shell else []), self.job)
        self.assert_job("PENDING", restarts=1)
        self.assertEqual(self.summary()["status"], "stopped")

        self.restart_now()
        self.wait_for_steps()
        # As PreemptMode=REQUEUE does: SIGTERM to the shell, srun and the tasks at once.
        self.box.ask("scontrol", "requeue", self.job)
        self.assert_job("PENDING", restarts=2)

        self.restart_now()
        self.assert_job("COMPLETED", restarts=2)
        self.assert_trained(nodes=4, ranks=4, starts=3, more=LONGER)
        self.assert_resumed(2)

    def test_the_script_saves_and_stays_cancelled(self):
        self.sbatch(SCRIPT, *self.arguments, *LONGER)
        self.wait_for_steps()
        self.box.ask("scancel", self.job)
        self.assert_job("CANCELLED", restarts=0)
        self.assertEqual(self.summary()["status"], "stopped")
        self.assertEqual(self.events("checkpoint")[-1]["step"], self.events("step")[-1]["step"])

    def test_the_script_does_not_requeue_bad_input(self):
        self.sbatch(SCRIPT, *self.arguments, "--set", "train.no_such_key=1")
        self.wait_for_start()
        self.assert_job("FAILED", restarts=0)
        self.assertEqual(self.field("ExitCode"), "2:0")
