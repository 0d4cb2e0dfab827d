"""Runs a command on a terminal of 30 rows and 100 columns, and prints all that it shows.

Each line of standard input is JSON: a text to wait for, and then a text to type or a new size.
It exits as the command did, unless that has left the terminal changed.
"""

import json
import os
import pty
import signal
import subprocess
import sys
import termios

signal.alarm(120)
master, slave = pty.openpty()
termios.tcsetwinsize(slave, (30, 100))
before = termios.tcgetattr(slave)
child = subprocess.Popen(sys.argv[1:], preexec_fn=lambda: os.login_tty(slave), pass_fds=[slave])
shown = b""
for wanted, answer in map(json.loads, sys.stdin):
    while wanted.encode() not in shown:
        shown += (more := os.read(master, 4096))
        print(more.decode(errors="replace"), end="", flush=True)
    shown = shown[shown.index(wanted.encode()) + len(wanted) :]
    if isinstance(answer, str):
        os.write(master, answer.encode())
    else:
        termios.tcsetwinsize(master, answer)
code = child.wait()
sys.exit(code if termios.tcgetattr(slave) == before else "the terminal was left changed")
