"""The numbers of the native protocol, named as in ClickHouse's Protocol.h and ProtocolDefines.h."""

from __future__ import annotations

import enum


class FromClient(enum.IntEnum):
    HELLO = 0
    QUERY = 1
    DATA = 2
    CANCEL = 3
    PING = 4
    TABLES_STATUS_REQUEST = 5
    SCALAR = 7


class FromServer(enum.IntEnum):
    HELLO = 0
    DATA = 1
    EXCEPTION = 2
    PROGRESS = 3
    PONG = 4
    END_OF_STREAM = 5
    PROFILE_INFO = 6
    TOTALS = 7
    EXTREMES = 8
    TABLES_STATUS_RESPONSE = 9
    LOG = 10
    TABLE_COLUMNS = 11
    PART_UUIDS = 12
    PROFILE_EVENTS = 14
    TIMEZONE_UPDATE = 17


class Since(enum.IntEnum):
    """The revision from which on the protocol has each thing."""

    SETTINGS_AS_STRINGS = 54429
    INTERSERVER_SECRET = 54441
    OPENTELEMETRY = 54442
    FORWARDED_FOR = 54443
    REFERER = 54447
    DISTRIBUTED_DEPTH = 54448
    INITIAL_QUERY_START_TIME = 54449
    PARALLEL_REPLICAS = 54453
    CUSTOM_SERIALIZATION = 54454
    ADDENDUM = 54458
    PARAMETERS = 54459
    QUERY_TIME_IN_PROGRESS = 54460
    PASSWORD_COMPLEXITY_RULES = 54461
    INTERSERVER_SECRET_V2 = 54462
    TOTAL_BYTES_IN_PROGRESS = 54463
    TABLE_READ_ONLY_CHECK = 54467
    ROWS_BEFORE_AGGREGATION = 54469
    CHUNKED_PACKETS = 54470
    VERSIONED_PARALLEL_REPLICAS = 54471
    EXTERNALLY_GRANTED_ROLES = 54472
    SERVER_SETTINGS = 54474
    QUERY_AND_LINE_NUMBERS = 54475
    JWT_IN_INTERSERVER = 54476
    QUERY_PLAN_SERIALIZATION = 54477
    VERSIONED_CLUSTER_FUNCTIONS = 54479


OLDEST_REVISION = int(Since.SETTINGS_AS_STRINGS)
# Both sides are told that the other speaks no later one. Every supported server has it.
NEWEST_REVISION = int(Since.VERSIONED_CLUSTER_FUNCTIONS)

STAGE_COMPLETE = 2  # of a query whose final result is wanted
STAGE_QUERY_PLAN = 7  # a plan follows in place of a text

CANCEL = bytes([FromClient.CANCEL])
PING = bytes([FromClient.PING])
PONG = bytes([FromServer.PONG])
END_OF_STREAM = bytes([FromServer.END_OF_STREAM])
