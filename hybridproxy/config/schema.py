"""The whole file."""

from __future__ import annotations

import logging
from typing import Annotated, Literal

from pydantic import BeforeValidator, model_validator

from hybridproxy.config.base import Bytes, Section
from hybridproxy.config.server import ServerKeys
from hybridproxy.config.tables import TableKeys

log = logging.getLogger(__name__)


class CacheConfig(Section):
    max_size: Bytes = 256 * 2**20
    """Memory for remembered cold results, shared out among the workers. 0 turns the cache off."""

    @model_validator(mode="before")
    @classmethod
    def _without_shared_size(cls, given: object) -> object:
        """Files that were written for the cache that proxies shared still load."""
        if not isinstance(given, dict) or "shared_size" not in given:
            return given
        log.warning("cache.shared_size no longer has an effect. Delete that line.")
        return {key: value for key, value in given.items() if key != "shared_size"}


class Config(ServerKeys, TableKeys):
    version: Annotated[Literal[1], BeforeValidator(lambda typed: 1 if typed == "1" else typed)]
    """The format of this file."""
    cache: CacheConfig = CacheConfig()
    """The memory of cold results."""
