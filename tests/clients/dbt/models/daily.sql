{{ config(materialized='incremental', incremental_strategy='append', order_by='event_date') }}
SELECT event_date, count() AS n, uniq(user_id) AS users
FROM {{ source('db', 'events') }}
{% if is_incremental() %}
WHERE event_date > (SELECT max(event_date) FROM {{ this }})
{% else %}
WHERE event_date < '2025-06-15'
{% endif %}
GROUP BY event_date
