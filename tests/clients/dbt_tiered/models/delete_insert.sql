{{ config(incremental_strategy='delete+insert', unique_key='id') }}
SELECT * FROM {{ ref('feed') }}
