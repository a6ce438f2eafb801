"""The rows of an experiment, from JSON Lines, JSON, CSV, TSV, YAML or Parquet, on disk or on the hub."""

from agentteam.experiment.datasets.rows import Row, read

__all__ = ["Row", "read"]
