{{ config(full_refresh=true) }}
SELECT * FROM {{ ref('feed') }}
