"""terminal.py COLUMNS NAME=VALUE COMMAND...: runs it in a terminal, and prints what it shows."""

import os
import pty
import sys
import termios

if __name__ == "__main__":
    columns, setting, *command = sys.argv[1:]
    process, terminal = pty.fork()
    if process == 0:
        termios.tcsetwinsize(0, (40, int(columns)))
        name, value = setting.split("=")
        environment = {key: it for key, it in os.environ.items() if key != name}
        environment |= {"TERM": "xterm"} | ({name: value} if value else {})
        os.execve(command[0], command, environment)
    try:
        while sent := os.read(terminal, 65536):
            sys.stdout.buffer.write(sent)
    except OSError:  # Linux says so when the other end has closed.
        pass
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))
