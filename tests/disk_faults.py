"""Makes one call to the file system, or all from some call on, go wrong."""

import builtins
import errno
import fcntl
import io
import multiprocessing
import os
import signal
import stat
from contextlib import ExitStack, contextmanager
from unittest import mock

from stoker.storage import workers

TAKE_SPACE = {"create", "write", "mkdir", "link", "rename", "replace", "fsync"}
CHANGE = {*TAKE_SPACE - {"fsync"}, "unlink", "rmdir", "truncate"}
ALL = {*CHANGE, "fsync", "open", "read", "close", "stat", "lstat", "listdir", "scandir", "flock"}

forking = multiprocessing.get_context("fork")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def error(number):
    def fail():
        raise OSError(number, os.strerror(number))

    return fail


@contextmanager
def faulty(folder, kinds, at, fault, lasts=False):
    """Calls `fault()` in place of call number `at` of these kinds in the folder. Yields all calls.

    A write that fails has written half of its bytes, and a failed `fsync` has lost the file's.
    """
    calls, real_open, real_fsync = [], io.open, os.fsync

    def is_due(kind, path):
        if kind not in kinds:
            return False
        calls.append((kind, path))
        return len(calls) > at if lasts else len(calls) == at + 1

    def is_inside(path, options=()):
        if isinstance(path, int) or "dir_fd" in options:
            return True
        return os.fspath(path).startswith(str(folder))

    def patched(kind, real):
        def call(path, *arguments, **options):
            creates = kind == "open" and arguments[0] & os.O_CREAT
            if is_inside(path, options) and is_due("create" if creates else kind, path):
                fault()
            return real(path, *arguments, **options)

        return call

    def fsync(descriptor):
        if is_due("fsync", descriptor):
            if stat.S_ISREG((found := os.fstat(descriptor)).st_mode):
                os.ftruncate(descriptor, 0)
                os.ftruncate(descriptor, found.st_size)
            fault()
        real_fsync(descriptor)

    class File(io.FileIO):
        def write(self, data):
            if is_due("write", self.name):
                super().write(bytes(data)[: memoryview(data).nbytes // 2])
                fault()
            return super().write(data)

        def readinto(self, buffer):
            return fault() if is_due("read", self.name) else super().readinto(buffer)

        def readall(self):
            return fault() if is_due("read", self.name) else super().readall()

        def truncate(self, size=None):
            return fault() if is_due("truncate", self.name) else super().truncate(size)

        def close(self):
            was_written = not self.closed and self.writable()
            super().close()
            if was_written and is_due("close", self.name):  # As NFS reports a failed write.
                fault()

    def open_file(path, mode="r", buffering=-1, *arguments, **options):
        if isinstance(path, int) or not is_inside(path) or "b" not in mode:
            return real_open(path, mode, buffering, *arguments, **options)
        if is_due("open" if mode[0] == "r" else "create", path):
            fault()
        raw = File(path, mode.replace("b", ""))
        kind = io.BufferedReader if mode == "rb" else io.BufferedWriter
        return raw if buffering == 0 else (io.BufferedRandom if "+" in mode else kind)(raw)

    with ExitStack() as stack:
        for name in ALL & vars(os).keys() - {"read", "write", "close", "fsync"}:
            stack.enter_context(mock.patch.object(os, name, patched(name, getattr(os, name))))
        for owner, name, value in [
            (os, "fsync", fsync),
            (fcntl, "flock", patched("flock", fcntl.flock)),
            (io, "open", open_file),
            (builtins, "open", open_file),
            (workers, "_THREADS", 1),  # So that the calls come in the same order each time.
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield calls


def in_child(work):
    """Returns the exit code."""
    process = forking.Process(target=work)
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode


EIO, ENOSPC = error(errno.EIO), error(errno.ENOSPC)
