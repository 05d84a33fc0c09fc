{{ config(
    incremental_strategy='microbatch', unique_key='id',
    event_time='seen', begin='2025-01-01', batch_size='month'
) }}
SELECT * FROM {{ ref('feed') }}
