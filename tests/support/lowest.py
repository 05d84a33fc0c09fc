"""Build an environment with the lowest version of each library that the product asks for.

python -m tests.support.lowest FOLDER
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.programs import ROOT

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # 3.1 stands for 3.1.0, and not for 3.1.6.
    lowest = [re.sub(r">=([\d.]+)(,<[\d.]+)?", r"==\1", each) for each in wanted]
    subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "-q", "--disable-pip-version-check"]
    subprocess.run([*pip, "-e", f"{ROOT}[dev]", *lowest], check=True)
