{{ config(materialized='table') }}
SELECT * FROM {{ ref('feed') }}
