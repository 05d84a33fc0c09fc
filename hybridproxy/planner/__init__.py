"""Pure planning: SQL text and table definitions in, a plan out. No I/O."""
