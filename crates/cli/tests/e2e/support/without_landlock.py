"""Runs a program as on a kernel that has no Landlock: seccomp answers its call with ENOSYS."""

import ctypes
import errno
import os
import struct
import sys

LOAD, JUMP_IF, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x50000, 0x7FFF0000
LANDLOCK_CREATE_RULESET = 444
SET_SECCOMP, SET_NO_NEW_PRIVS, FILTER = 22, 38, 2

steps = [
    (LOAD, 0, 0, 0),
    (JUMP_IF, 0, 1, LANDLOCK_CREATE_RULESET),
    (RETURN, 0, 0, FAIL | errno.ENOSYS),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
prctl = ctypes.CDLL(None).prctl
assert prctl(SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, [1, 0, 0, 0])) == 0
assert prctl(SET_SECCOMP, ctypes.c_ulong(FILTER), program) == 0
os.execv(sys.argv[1], sys.argv[1:])
