"""The process in which a proxy has a statement carried out, or finished."""

from __future__ import annotations

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.config.schema import Config
from hybridproxy.mover import child
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.recover import recover
from hybridproxy.mover.rewrite.columns import write_columns
from hybridproxy.mover.run import mover_run
from hybridproxy.mover.statements.messages import Finish, Outcome, WriteColumns
from hybridproxy.mover.statements.order import carry_out
from hybridproxy.mover.statements.prepare import RehearsalError
from hybridproxy.mover.statements.record import pending_records
from hybridproxy.mover.succession import settle_names
from hybridproxy.statements.work import Order
from hybridproxy.tables.deployment import Deployment

_FILES_IN_A_TURN = 16  # so that other movers get theirs in between


class _Proxy:
    async def send(self) -> Outcome:
        child.tell(reached="ready")
        outcome: Outcome = await child.next_message()
        return outcome

    def is_done(self) -> None:
        child.tell(reached="visible")


async def _work(config: Config, task: Order | Finish | WriteColumns) -> dict[str, object]:
    progress = child.Events()
    async with Deployment(config) as deployment:
        if isinstance(task, Order):
            return await _carry_out(deployment, task, progress)
        if isinstance(task, Finish):
            await settle_names(deployment, [task.table], progress, wait=False)
            definition = await deployment.read(task.table)
            if not definition or not (definition.pending or definition.bypasses):
                return {"done": True}
        async with mover_run(deployment, task.table, progress, wait=False) as run:
            for pair in run.pairs:
                await check_pair(pair)
            await recover(run, waits=False)
            ending: dict[str, object] = {"done": not pending_records(run)}
            if isinstance(task, WriteColumns) and ending["done"]:
                for pair in run.with_lakes:
                    if not await write_columns(run, pair, _FILES_IN_A_TURN if task.fills else 0):
                        ending = {"goes_on": True}
                    await review(pair)  # the records' checksums are of the former columns
            await run.finish()
    return ending


async def _carry_out(deployment: Deployment, order: Order, progress: Progress) -> dict[str, object]:
    try:
        await carry_out(deployment, order, _Proxy(), progress)
    except RehearsalError as error:
        return {"error": str(error), "code": error.code, "name": error.name}
    except ClickHouseError as error:  # which quotes our own statement
        return {"error": brief(error)}
    return {"done": True}


if __name__ == "__main__":
    child.main(_work)
