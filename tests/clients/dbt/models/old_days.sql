{{ config(materialized='view') }}
SELECT event_date, count() AS n
FROM {{ source('db', 'events') }}
WHERE event_date < '2025-03-01'
GROUP BY event_date
