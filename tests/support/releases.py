"""Earlier releases, installed from this repository's history, to write the state that must last."""

import fcntl
import subprocess
import sys

from tests.support.programs import CACHE, ROOT

# Each commit, and what it needs in place of the libraries that are installed today.
RELEASES = {
    "e837f4a093af5a79a316bd97d92563b8010d2f33": ["aiohttp>=3.14,<3.15"],
    "c01df16590733f82b2995adcfdf901807fa94c67": [],
}


def install(commit):
    """The folder that, as PYTHONPATH, makes `python -P -m hybridproxy` run that release."""
    [commit] = (known for known in RELEASES if known.startswith(commit))
    folder = CACHE / "releases" / commit[:7]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            pip = [sys.executable, "-m", "pip", "install", "-qU", "--no-deps", "--target", folder]
            subprocess.run([*pip, f"git+file://{ROOT}@{commit}", *RELEASES[commit]], check=True)
            (folder / "ready").touch()
    return folder
