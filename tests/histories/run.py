"""Play generated histories, and shrink those that fail.

For a long run: python -m tests.histories.run --histories 1000
"""

import argparse
import collections
import contextlib
import itertools
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from hybridproxy.embedded.node import running, shards
from tests.histories.ahead import HistoryAhead, draw_ahead
from tests.histories.history import History, draw, draw_statements
from tests.mover.tiering import KEEPER

_numbers = itertools.count()


def play(nodes, seed, steps, patient=False, kind=History):
    """Gives the counts, and the story if it failed."""
    history = kind(nodes, f"h{seed}n{next(_numbers)}x", seed, patient)
    try:
        history.play(steps)
    except Exception:
        return history.tally, "\n".join([*history.story, traceback.format_exc(limit=-3)[-2500:]])
    finally:
        history.close()
    return history.tally, ""


def shrunk(nodes, seed, steps, story, kind):
    """The story of as few of the steps as still fail."""
    for step in steps[:0:-1]:
        fewer = [each for each in steps if each != step]
        if shorter := play(nodes, seed, fewer, kind=kind)[1]:
            steps, story = fewer, shorter
    return story


def outcome(nodes, seed, shrink=True, patient=False, draw=draw, kind=History):
    tally, story = play(nodes, seed, draw(seed), patient, kind)
    if story and shrink and not patient:
        story = shrunk(nodes, seed, draw(seed), story, kind)
    return tally, story and f"Seed {seed}: {story}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first history's seed")
    parser.add_argument("--seeds", type=int, nargs="*", help="just these")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument(
        "--patient", action="store_true", help="wait out the default trim_grace; use many workers"
    )
    parser.add_argument("--statements", action="store_true", help="each sends some statements")
    parser.add_argument("--ahead", action="store_true", help="each has turns of export_after")
    given = parser.parse_args()
    seeds = given.seeds or range(given.first, given.first + given.histories)
    total = collections.Counter()
    with contextlib.ExitStack() as stack:
        nodes = shards(Path(stack.enter_context(tempfile.TemporaryDirectory())), users=KEEPER)
        stack.enter_context(running(nodes))
        for node in nodes:
            node.sql("CREATE DATABASE db")
        addresses = itertools.repeat([replace(node, process=None) for node in nodes])
        pool = stack.enter_context(ProcessPoolExecutor(given.workers))
        playing = partial(outcome, shrink=not given.no_shrink, patient=given.patient)
        if given.ahead:
            playing = partial(playing, draw=draw_ahead, kind=HistoryAhead)
        elif given.statements:
            playing = partial(playing, draw=draw_statements)
        for tally, story in pool.map(playing, addresses, seeds):
            total += tally + collections.Counter(histories=1, failed=1 if story else 0)
            if story or not total["histories"] % 50:
                print(story or dict(sorted(total.items())), flush=True)
    print(dict(sorted(total.items())))
    return bool(total["failed"])


if __name__ == "__main__":
    sys.exit(main())
