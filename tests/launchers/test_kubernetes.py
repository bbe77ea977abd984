"""The shipped manifest's pods, as processes."""

import os
import signal
from pathlib import Path

from support import CONFIG, EXAMPLES, LONGER, SECRET, SETTINGS, LauncherTest, lacking


class Manifest(LauncherTest):
    def setUp(self):
        try:
            import yaml
        except ImportError:
            lacking("not installed: PyYAML")
        super().setUp()
        self.service, self.job = yaml.safe_load_all((EXAMPLES / "clusters/job.yaml").read_text())
        self.pod = self.job["spec"]["template"]["spec"]
        (self.container,) = self.pod["containers"]

    def name_of_first_pod(self):
        """As the cluster's DNS would have it."""
        self.assertEqual(self.job["spec"]["completionMode"], "Indexed")
        self.assertEqual(self.service["spec"]["clusterIP"], "None")
        self.assertEqual(self.service["metadata"]["name"], self.pod["subdomain"])
        labels = self.job["spec"]["template"]["metadata"]["labels"]
        self.assertLessEqual(self.service["spec"]["selector"].items(), labels.items())
        return f"{self.job['metadata']['name']}-0.{self.pod['subdomain']}"

    def start_pods(self, *more):
        env = {}
        for variable in self.container["env"]:
            is_secret = "secretKeyRef" in variable.get("valueFrom", {})
            env[variable["name"]] = SECRET["TRAINER_SECRET"] if is_secret else variable["value"]
        host, port = env["TRAINER_COORDINATOR"].split(":")
        self.assertEqual(host, self.name_of_first_pod())
        env["TRAINER_COORDINATOR"] = f"127.0.0.1:{port}"

        (claim,) = (it["name"] for it in self.pod["volumes"] if "persistentVolumeClaim" in it)
        (mount,) = (it["mountPath"] for it in self.container["volumeMounts"] if it["name"] == claim)
        here = {f"{mount}/trainer.toml": CONFIG, f"{mount}/run": self.out, "cuda": "cpu"}
        words = [here.get(word, word) for word in self.container["args"]]
        self.assertIn(self.out, words, "the run folder is not on the claim")
        command = [*self.container["command"], *words, *SETTINGS, *more]
        return [
            self.box.start(f"pod{index}", command, env | {"JOB_COMPLETION_INDEX": str(index)})
            for index in range(self.job["spec"]["parallelism"])
        ]

    def assert_pods_trained(self, **details):
        pods = self.job["spec"]["completions"]
        gpus = self.container["resources"]["limits"]["nvidia.com/gpu"]
        self.assert_trained(nodes=pods, ranks=pods * gpus, **details)

    def test_pods_train_as_one(self):
        self.assert_exit(0, *self.start_pods())
        self.assert_pods_trained()

    def test_evicting_the_first_pod_loses_no_step(self):
        pods = self.start_pods(*LONGER)
        self.wait_for_steps()
        # nsenter does not pass a signal on to its child.
        child = Path(f"/proc/{pods[0].pid}/task/{pods[0].pid}/children").read_text()
        os.kill(int(child), signal.SIGTERM)
        self.assert_exit(143, *pods)
        ignored = {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [143]}}
        self.assertIn(ignored, self.job["spec"]["podFailurePolicy"]["rules"])

        self.assert_exit(0, *self.start_pods(*LONGER))
        self.assert_pods_trained(starts=2, more=LONGER)
        self.assert_resumed(1)
