"""Reading ClickHouse SQL: tokens, a syntax tree with exact spans, and quoting."""
