{{ config(incremental_strategy='legacy', unique_key='id') }}
SELECT * FROM {{ ref('feed') }}
