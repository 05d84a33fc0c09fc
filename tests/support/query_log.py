"""ClickHouse answers a statement a moment before it hands the entry to its log."""

import time

# Of other clients than the proxy. The embedded engine's own statement never ends.
_OTHERS = (
    "SELECT query_id FROM system.processes WHERE http_user_agent != 'hybridproxy' "
    "AND query NOT LIKE '%sleepEachRow(1) FROM system.numbers%'"
)
_PATIENCE_SECONDS = 2  # a statement that runs on for so long has not been answered


def flush_log(node):
    """Have the log show every statement that has been answered."""
    deadline, running = time.monotonic() + _PATIENCE_SECONDS, set(node.sql(_OTHERS).split())
    while running and time.monotonic() < deadline:
        time.sleep(0.005)
        running &= set(node.sql(_OTHERS).split())
    node.sql("SYSTEM FLUSH LOGS query_log")
