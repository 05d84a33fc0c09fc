"""The settings of hybridproxy's own statements."""

# ClickHouse's own 500 make a query hang for many minutes while the store is down.
S3_RETRIES = "6"

QUIET = {"log_queries": "0"}

PROBE_SECONDS = 3  # for a server that may be down, where others will do
ANSWER_SECONDS = 10
# For a question that is given up after that long. It must not go on running, and pile up.
PROMPT = {
    **QUIET,
    "max_execution_time": str(ANSWER_SECONDS + 1),
    "timeout_overflow_mode": "throw",
    "cancel_http_readonly_queries_on_client_close": "1",
    "readonly": "2",
}

# Whatever the account's profile says, the statement sees every row or fails.
EXACT = {
    "skip_unavailable_shards": "0",
    "fallback_to_stale_replicas_for_distributed_queries": "0",
    "load_balancing": "in_order",  # so that one statement sees no less than the one before
    "select_sequential_consistency": "0",  # it hides the parts that await their quorum
    "use_query_cache": "0",
    "final": "0",
    "apply_deleted_mask": "1",
    "apply_patch_parts": "1",
    "apply_mutations_on_fly": "0",
    "limit": "0",
    "max_execution_time": "0",
    "max_result_rows": "0",
    "max_result_bytes": "0",
    "max_rows_to_read": "0",
    "max_bytes_to_read": "0",
    "max_partitions_to_read": "-1",
    "force_primary_key": "0",
    "force_index_by_date": "0",
    "read_overflow_mode": "throw",
    "timeout_overflow_mode": "throw",
    "result_overflow_mode": "throw",
    "group_by_overflow_mode": "throw",
    "max_query_size": str(2**26),
    "s3_retry_attempts": S3_RETRIES,
    "cancel_http_readonly_queries_on_client_close": "1",
    "readonly": "2",
}

WRITING = {
    **{name: value for name, value in EXACT.items() if name != "readonly"},
    "async_insert": "0",
    "insert_quorum": "0",  # a mover waits for every replica itself
    "optimize_on_insert": "0",
    "max_partitions_per_insert_block": "0",
    "allow_suspicious_low_cardinality_types": "1",
}
