"""The kit that `./x gpu-kit` has left, copied elsewhere and run against the stand-ins."""

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAND_INS = ROOT / "target/tmp/standins"
STAGES = ["survey", "operations", "train", "faults", "speed", "profile"]
PATIENCE = 1800


def keys_within(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_within, value.values()))
    return set().union(*map(keys_within, value)) if isinstance(value, list) else set()


def processes_of(folder):
    """The command lines that name it."""
    lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            lines.append(path.read_bytes())
        except OSError:
            continue
    return [line for line in lines if os.fsencode(folder) in line]


class KitTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        nvidia = Path(sysconfig.get_path("platlib"), "nvidia")
        subprocess.run([ROOT / "tests/standins/build", nvidia, STAND_INS], check=True)
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory(prefix="a kit ")))
        shutil.copytree(ROOT / ".gpu", cls.folder / ".gpu")

    def run_kit(self, *arguments, **variables):
        environment = {
            **os.environ,
            "LD_LIBRARY_PATH": str(STAND_INS),
            "TRAINER_CUDA_LIBRARIES": str(STAND_INS),
            "XDG_CACHE_HOME": str(STAND_INS / "cache"),
            "STANDIN_DEVICES": "1",
            "TMPDIR": str(self.folder),
            **variables,
        }
        self.out = self.folder / self.id()
        command = [".gpu/run", self.out, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, timeout=PATIENCE
        )
        self.assertEqual(processes_of(self.folder), [])
        self.result = json.loads((self.out / "result.json").read_text())
        self.assertEqual(self.result["status"] == "passed", done.returncode == 0)
        self.said = done.stdout.decode() + done.stderr.decode()

    def checks(self, stage, status):
        every = self.result["stages"][stage]["checks"]
        return {it["check"]: it for it in every if it["status"] == status}

    def test_with_no_gpu_it_says_why(self):
        self.run_kit(STANDIN_DEVICES="0")
        self.assertEqual(self.result["status"], "failed")
        self.assertIn("CUDA_ERROR_NO_DEVICE", self.result["why"])

    def test_every_stage_passes_and_gives_no_timings(self):
        self.run_kit()
        self.assertEqual(self.result["status"], "passed", self.said)
        self.assertEqual(list(self.result["stages"]), STAGES)
        self.assertTrue(self.result["stand_ins"])
        self.assertFalse(keys_within(self.result) & {"timings", "seconds"})
        self.assertNotRegex(json.dumps(self.result), r"TB/s|TFLOP|\d ms|\\u00d7 \(")
        logs = {f"{stage}.log" for stage in STAGES}
        self.assertEqual({it.name for it in self.out.iterdir()}, {"result.json", *logs})

        self.assertIn("attention, large, bf16", self.checks("operations", "passed"))
        self.assertEqual(len(self.checks("train", "passed")), 7)
        *_, whole, sharded = faults = self.checks("faults", "passed").values()
        self.assertEqual(len(faults), 6)
        self.assertIn("sharded", sharded["check"])
        for two_ranks in whole, sharded:
            self.assertIn("NCCL_MULTI_RANK_GPU_ENABLE=1: the calm bits", two_ranks["remark"])
        self.assertLessEqual({"mlp", "resnet50", "gpt2"}, set(self.checks("speed", "passed")))
        listed = [it["launches_listed"] for it in self.checks("profile", "passed").values()]
        self.assertEqual(listed, [30, 30])

    def test_an_older_nccl_shares_the_gpu_as_two_machines(self):
        self.run_kit("faults", STANDIN_NCCL_VERSION="22809")
        *_, whole, sharded = self.checks("faults", "passed").values()
        for two_ranks in whole, sharded:
            self.assertIn("by NCCL_HOSTID: the calm bits", two_ranks["remark"], self.said)
            (refusal,) = two_ranks["did_not_work"].values()
            self.assertIn("needs NCCL 2.30", refusal)

    def test_it_says_so_if_neither_way_of_sharing_works(self):
        self.run_kit("faults", STANDIN_NCCL_VERSION="22602")
        whole, sharded = self.checks("faults", "skipped").values()
        for two_ranks in whole, sharded:
            self.assertIn("neither way", two_ranks["remark"])
            self.assertEqual(len(two_ranks["did_not_work"]), 2)

    def test_a_wrong_kernel_fails_the_checks_that_use_it(self):
        self.run_kit("operations", "train", STANDIN_WRONG="max_pool_gradient")
        self.assertEqual(self.result["why"], "checks failed in operations, train")
        (failure,) = self.checks("operations", "failed").values()
        self.assertEqual(failure["check"], "pool2d max")
        self.assertIn("and on the CPU", failure["remark"])
        self.assertIn("digits in f32, twice", self.checks("train", "passed"))
        self.assertIn("gets max_pool2d backward of [", (self.out / "train.log").read_text())

    def test_a_hang_costs_only_its_stage(self):
        # Of the two, only the first has an operation that launches this kernel.
        hang = {"STANDIN_HANGS": "average_pool_gradient"}
        self.run_kit("operations", "profile", "--deadline=operations=15", **hang)
        self.assertEqual(self.result["why"], "checks failed in operations", self.said)
        (failure,) = self.checks("operations", "failed").values()
        self.assertIn("deadline", failure["remark"])
        self.assertIn("stages.py", (self.out / "operations.log").read_text())
        self.assertEqual(len(self.checks("profile", "passed")), 2)
