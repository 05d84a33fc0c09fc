"""Programs that pip cannot install, for the `heavy` tests and the benchmarks."""

import contextlib
import fcntl
import shutil
import subprocess
from pathlib import Path

from hybridproxy.embedded.node import wait_until

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"


def program(name, *, conda=None):
    """The program's path: from PATH, or else fetched from conda-forge's package `conda`."""
    if found := shutil.which(name):
        return found
    if conda is None:
        raise RuntimeError(f"This needs `{name}` on PATH. Install it with your package manager.")
    prefix = CACHE / "programs" / conda
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin" / name).exists():
            if not shutil.which("micromamba"):
                raise RuntimeError(f"This needs `{name}` on PATH, or `micromamba` to fetch it.")
            fetch = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", conda]
            subprocess.run(fetch, check=True)
    return str(prefix / "bin" / name)


@contextlib.contextmanager
def daemon(command, log, until, start=subprocess.Popen, **options):
    """Run a server until the block ends. The block begins once `until()` holds."""
    with log.open("ab") as output:
        process = start(command, stdout=output, stderr=output, **options)
    try:
        with contextlib.suppress(Exception):
            wait_until(lambda: process.poll() is not None or until(), "it")
        assert until(), f"{command} did not get ready:\n{log.read_text(errors='replace')[-3000:]}"
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def browser():
    """Chromium, driven by Playwright."""
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program("chromium"), args=quiet)
        with contextlib.closing(launched):
            yield launched
