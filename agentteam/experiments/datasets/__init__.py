"""The rows of an experiment, from JSON Lines, JSON, CSV, TSV, Excel, YAML or Parquet, on disk or on the hub."""

from agentteam.experiments.datasets.rows import DatasetRow, read

__all__ = ["DatasetRow", "read"]
