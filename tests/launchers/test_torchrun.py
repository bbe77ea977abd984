from support import SECRET, LauncherTest, need


class Torchrun(LauncherTest):
    def torchrun(self, name, options, *more):
        need("torchrun")
        command = ["torchrun", *options, "--no-python", "trainer", *self.arguments, *more]
        return self.box.start(name, command, SECRET)

    def test_one_launcher_with_three_tasks(self):
        self.assert_exit(0, self.torchrun("torchrun", ["--nproc-per-node=3"]))
        self.assert_trained(nodes=3, ranks=3)

    def test_two_launchers_with_a_task_of_two_ranks_each(self):
        job = ["--nnodes=2", "--master-addr=127.0.0.1", "--master-port=29500"]
        launchers = [
            self.torchrun(f"torchrun{node}", [*job, f"--node-rank={node}"], "--ranks", "2")
            for node in range(2)
        ]
        self.assert_exit(0, *launchers)
        self.assert_trained(nodes=2, ranks=4)

    def test_two_launchers_that_meet_through_c10d(self):
        job = ["--nnodes=2", "--rdzv-endpoint=localhost:29500", "--rdzv-backend=c10d"]
        launchers = [self.torchrun(f"torchrun{node}", job) for node in range(2)]
        self.assert_exit(0, *launchers)
        self.assert_trained(nodes=2, ranks=2)
