"""Start `hybridproxy` by a fork of a process that has imported it, which saves two seconds."""

import multiprocessing
import os
import signal
import subprocess
import sys

from hybridproxy.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload", __name__])
# Variables that are read as Python or a library loads, which is too early for a fork.
_READ_AT_IMPORT = ("PYTHON", "PYICEBERG_", "SSL_", "TZ", "LANG", "LC_")


def can_fork(env):
    """Only in a test: a benchmark measures a process as a user would start it."""
    changed = (key for key in {*env, *os.environ} if env.get(key) != os.environ.get(key))
    return "PYTEST_VERSION" in env and not any(key.startswith(_READ_AT_IMPORT) for key in changed)


class Forked:
    """A command in a process of its own, with the methods of `subprocess.Popen` that tests use."""

    def __init__(self, words, *, stdout, stderr, env, cwd=None):
        """`stdout` and `stderr` are files with names."""
        self.args = words
        outputs = os.path.realpath(stdout.name), os.path.realpath(stderr.name)
        self._process = CONTEXT.Process(target=_run, args=[words, outputs, env, cwd], daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            try:
                os.kill(self.pid, number)
            except ProcessLookupError:
                self.wait()

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(words, outputs, env, cwd):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(env)
    if cwd:
        os.chdir(cwd)
    sys.argv = ["hybridproxy", *words]
    main(words, "hybridproxy")
