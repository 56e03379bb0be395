"""Raw files to lanes of Arrow shards, on DuckDB or Spark."""
