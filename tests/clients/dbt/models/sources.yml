sources:
  - name: db
    tables:
      - name: events
        columns:
          - name: user_id
            data_tests: [not_null]
