"""What `status` shows of moves. Importing it is light."""

from __future__ import annotations

import asyncio
import importlib
from typing import TYPE_CHECKING

from hybridproxy.tables.status.model import MoveFacts

if TYPE_CHECKING:
    from hybridproxy.tables.definition import Definition
    from hybridproxy.tables.deployment import Deployment


async def report(deployment: Deployment, definition: Definition) -> MoveFacts:
    module = await asyncio.to_thread(importlib.import_module, "hybridproxy.mover.facts")
    facts: MoveFacts = await module.move_facts(deployment, definition)
    return facts
