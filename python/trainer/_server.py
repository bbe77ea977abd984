"""The process that imports the user's code once, and starts a worker for each request of the host.

`host/loader/src/python/server.rs` is the other end. Standard input is its socket.
"""

import ctypes
import faulthandler
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from ._worker import Worker

# The package's folder is an argument, since the script's `sys.path` is not known until it is read.
BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from trainer._server import main; main()"
)
_PACKAGES = str(Path(__file__).parent.parent)
_SET_PARENT_DEATH_SIGNAL = 1
# For `mallopt`: without these, each large tensor is mapped and faulted in afresh.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _KEPT_BYTES = -1, -3, 32 << 20
_THREAD_COUNTS = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
# A scheduler sends these to a whole job, and stopping is the supervisor's to decide.
STOPPING = [
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
]
COMMAND, SCRIPT = "command.json", "script.json"
# The status file holds the place of the sample in hand, and then text.
TEXT_START = 8

_libc = ctypes.CDLL(None)


def command() -> list[str]:
    """It takes the folder of objects as one more argument."""
    return [sys.executable, "-P", "-c", BOOTSTRAP, _PACKAGES]


def describe_script(folder: Path) -> None:
    folder.joinpath(COMMAND).write_text(json.dumps(command()))
    script = {"argv": sys.argv, "path": [str(it) for it in sys.path], "folder": str(Path.cwd())}
    folder.joinpath(SCRIPT).write_text(json.dumps(script))


def _do_nothing(*_: object) -> None:
    pass


def _survive_stop_signals() -> None:
    """With a handler, since `SIG_IGN` would pass to the programs that a dataset starts."""
    for number in STOPPING:
        signal.signal(number, _do_nothing)
        # Native code may not retry a system call.
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)


def _let_signals_stop_forks() -> None:
    """They are blocked during a fork, or one that is sent at once would meet the handler."""
    saved = threading.local()

    def block() -> None:
        saved.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)

    def restore() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, saved.mask)

    def reset() -> None:
        for number in STOPPING:
            if signal.getsignal(number) is _do_nothing:
                signal.signal(number, signal.SIG_DFL)
        restore()

    os.register_at_fork(before=block, after_in_parent=restore, after_in_child=reset)


def _open_worker(folder: Path) -> "Worker":
    """Libraries are imported with one thread, so that the process can be forked."""
    script = json.loads(folder.joinpath(SCRIPT).read_text())
    sys.argv, sys.path[:] = script["argv"], [*script["path"], _PACKAGES]
    with suppress(OSError):
        os.chdir(script["folder"])
    given = {name: os.environ.get(name) for name in _THREAD_COUNTS}
    os.environ.update(dict.fromkeys(given, "1"))
    from ._worker import Worker

    worker = Worker(folder)
    for name, value in given.items():
        os.environ.pop(name) if value is None else os.environ.update({name: value})
    # The collector would otherwise write to every object, and so copy its page.
    gc.freeze()
    return worker


def _serve(worker: "Worker", parent: int, connection: int, status: int) -> NoReturn:
    try:
        _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() == parent:
            os.setpgid(0, 0)
            faulthandler.enable(status, all_threads=False)
            faulthandler.register(signal.SIGVTALRM, status, all_threads=False)
            worker.serve(socket.socket(fileno=connection), status)
    finally:
        os._exit(0)


class _Server:
    def __init__(self, folder: Path, control: socket.socket) -> None:
        self.folder, self.control, self.worker = folder, control, _open_worker(folder)
        # Each worker's socket and status file, by its process id.
        self.children: dict[int, tuple[int, int]] = {}
        self.killed: set[int] = set()
        self.wakeups, self.waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> None:
        signal.signal(signal.SIGCHLD, _do_nothing)
        signal.set_wakeup_fd(self.waker, warn_on_full_buffer=False)
        # From here on the socket's closing ends it, which it must see even if it is stopped.
        _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGCONT)
        try:
            while self.take_turn():
                pass
        finally:
            for pid in self.children:
                _kill(pid)

    def take_turn(self) -> bool:
        """False once the host has gone."""
        poll = select.poll()
        for file in self.control.fileno(), self.wakeups:
            poll.register(file, select.POLLIN)
        for pid, (connection, _) in self.children.items():
            if pid not in self.killed:
                poll.register(connection, select.POLLRDHUP)
        ready = dict(poll.poll())
        if self.wakeups in ready:
            os.read(self.wakeups, 1 << 16)
        for pid, (connection, _) in list(self.children.items()):
            if connection in ready:
                _kill(pid)
                self.killed.add(pid)
            self.reap(pid)
        if self.control.fileno() in ready:
            _, files, _, _ = socket.recv_fds(self.control, 1, 2)
            if not files:
                return False
            self.start(*files)
        return True

    def start(self, connection: int, status: int) -> None:
        os.lseek(status, TEXT_START, os.SEEK_SET)
        parent, own = os.getpid(), [self.control.fileno(), self.wakeups, self.waker]
        own += [file for files in self.children.values() for file in files]
        # The worker inherits this, and keeps it until it has its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
        if len(list(Path("/proc/self/task").iterdir())) > 1:
            arguments = [*command(), str(self.folder), *map(str, (parent, connection, status))]
            for file in connection, status:
                os.set_inheritable(file, True)
            pid = os.posix_spawn(arguments[0], arguments, os.environ, setpgroup=0)
        elif (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _survive_stop_signals()
            for file in own:
                os.close(file)
            _serve(self.worker, parent, connection, status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
        for file in connection, status:
            os.set_inheritable(file, False)
        self.children[pid] = connection, status

    def reap(self, pid: int) -> None:
        """Its socket closes first, so that the host never signals an id that is free."""
        if not (ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            return
        connection, status = self.children.pop(pid)
        self.killed.discard(pid)
        how = f"the worker exited with status {ended.si_status}"
        if ended.si_code != os.CLD_EXITED:
            how = (
                f"the worker died of signal {ended.si_status} ({signal.strsignal(ended.si_status)})"
            )
        os.write(status, f"\nended: {how}".encode())
        os.close(status)
        os.close(connection)
        _kill(pid)
        os.waitpid(pid, 0)


def _kill(pid: int) -> None:
    """With any process that it has started."""
    for kill in os.killpg, os.kill:
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)


def main() -> None:
    folder, *own = sys.argv[1:]
    _survive_stop_signals()
    _let_signals_stop_forks()
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_MMAP_THRESHOLD, _KEPT_BYTES)
        _libc.mallopt(_TRIM_THRESHOLD, 4 * _KEPT_BYTES)
    faulthandler.enable()
    if own:
        _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        _serve(_open_worker(Path(folder)), *map(int, own))
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _Server(Path(folder), control).run()
    os._exit(0)
