{{ config(incremental_strategy='insert_overwrite') }}
SELECT * FROM {{ ref('feed') }}
