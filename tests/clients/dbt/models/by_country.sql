{{ config(materialized='table', order_by='country') }}
SELECT country, count() AS n, sum(revenue) AS revenue, max(user_id) AS last_user
FROM {{ source('db', 'events') }}
GROUP BY country
