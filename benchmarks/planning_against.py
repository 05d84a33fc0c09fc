"""`benchmarks.planning` of this tree and of an earlier release, in turns on one server.

python -m benchmarks.planning_against e837f4a
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

from benchmarks import peers
from benchmarks.race import machine, print_table
from tests.support.programs import ROOT
from tests.support.proxy import proxy
from tests.support.releases import RELEASES, install
from tests.support.stack import tiered

# Each side runs its own copy of the benchmark, which knows its own modules' names.
_MEASURE = """
import asyncio, json, pathlib, sys
from benchmarks.planning import measure
print(json.dumps(asyncio.run(measure(pathlib.Path(sys.argv[1]), int(sys.argv[2])))))
"""


def measure(folders, config, rounds):
    command = [sys.executable, "-P", "-c", _MEASURE, config, str(rounds)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    return json.loads(subprocess.check_output(command, env=env))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", choices=[each[:7] for each in RELEASES])
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=100, help="in each turn")
    options = parser.parse_args()
    commit, installed = options.commit, install(options.commit)
    with peers.scratch() as folder, tiered(folder, 10_000) as stack:
        archive = subprocess.check_output(
            ["git", "archive", commit, "benchmarks", "tests"], cwd=ROOT
        )
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        sides = {commit: [installed, folder], "this tree": [ROOT]}
        turns = {side: [] for side in sides}
        # The release publishes, since both can read what it writes.
        with proxy(stack.config(), folder, env={"PYTHONPATH": str(installed)}) as publishing:
            for turn in range(options.turns):
                for side in sorted(sides, reverse=turn % 2):
                    turns[side].append(measure(sides[side], publishing.config, options.rounds))
    rows = []
    for query, kinds in turns[commit][0].items():
        for kind in kinds:
            then, now = (statistics.median(t[query][kind] for t in turns[side]) for side in sides)
            figures = f"{then * 1000:.3f}", f"{now * 1000:.3f}", f"{now / then:.2f}"
            rows.append([f"{query}, {kind}", *figures, "met" if now <= 1.1 * then else "MISSED"])
    print(f"Medians in ms; {machine()}\n")
    print_table(["", *sides, "Ratio", "At most 1.1"], rows)
    raise SystemExit(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    main()
