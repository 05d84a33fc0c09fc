{{ config(incremental_strategy='append') }}
SELECT * FROM {{ ref('feed') }}
