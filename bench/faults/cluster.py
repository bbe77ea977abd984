"""A job on three machines, which are processes of this one that talk over loopback."""

import secrets
import socket
from collections.abc import Sequence
from pathlib import Path
from signal import SIGKILL, SIGTERM, Signals

from .job import Job

# Those beside the coordinator, which have a rank each.
NODES = (1, 2)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "{}:{}".format(*probe.getsockname())


class Cluster(Job):
    """The coordinator, with `ranks` of its own. It stands for the other machines too."""

    def __init__(self, command: Sequence[str], out: Path, ranks: int) -> None:
        self._shared = [*command, f"--nodes={1 + len(NODES)}", f"--coordinator={free_address()}"]
        self._secret = {"TRAINER_SECRET": secrets.token_hex()}
        super().__init__([*self._shared, "--node-rank=0"], out, ranks, variables=self._secret)
        self.ranks += len(NODES)
        self.machines: dict[int, Job] = {}
        for node in NODES:
            self.start_machine(node)

    def start_machine(self, node: int) -> None:
        command, out = [*self._shared, f"--node-rank={node}"], self.out.with_name(f"machine-{node}")
        self.machines[node] = Job(command, out, 1, variables=self._secret)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for machine in self.machines.values():
            machine.__exit__(*error)

    def processes(self) -> dict[int, str]:
        others = (machine.processes().items() for machine in self.machines.values())
        return super().processes() | {pid: state for each in others for pid, state in each}

    def send(self, pid: int, signal: Signals) -> bool:
        others = (machine.send(pid, signal) for machine in self.machines.values())
        return super().send(pid, signal) or any(others)

    def stop(self, signal: Signals = SIGTERM) -> None:
        """The others stop with the coordinator. If it is killed they wait, so they are too."""
        self._process.send_signal(signal)
        for machine in self.machines.values():
            machine.stop(signal) if signal == SIGKILL else machine.await_exit(signal)
        self.await_exit(signal)
