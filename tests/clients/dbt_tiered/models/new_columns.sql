{{ config(incremental_strategy='delete+insert', unique_key='id', on_schema_change='sync_all_columns') }}
{% set round = env_var('ROUND') | int %}
-- Each round drops a column and adds one. The first also changes a type.
SELECT day, id, {{ 'toFloat64' if round else 'toUInt32' }}(f.amount) AS amount, id AS round_{{ round }}
FROM {{ ref('feed') }} AS f
