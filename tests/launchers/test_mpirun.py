from support import SECRET, LauncherTest, need


class Mpirun(LauncherTest):
    def test_three_tasks(self):
        need("mpirun.openmpi")
        mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
        # Otherwise it wants ssh and a network, even when every task is local.
        mpirun += ["--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo"]
        mpirun += ["-x", "TRAINER_SECRET", "-x", "TRAINER_COORDINATOR=localhost:29501"]
        command = [*mpirun, "trainer", *self.arguments]
        self.assert_exit(0, self.box.start("mpirun", command, SECRET))
        self.assert_trained(nodes=3, ranks=3)
