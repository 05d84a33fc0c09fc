{{ config(materialized='view', event_time='seen') }}
{% set round = env_var('ROUND') | int %}
-- Each later round changes some rows of every month but January, and adds some.
SELECT
    toDate('2025-01-01') + number % 120 AS day,
    toDateTime(day) + number AS seen,
    number AS id,
    number * 10 + {{ round }} AS amount
FROM numbers({{ 1200 + 300 * round }})
{% if round %}
WHERE id % 7 = {{ round }} AND day >= '2025-02-01'
{% endif %}
