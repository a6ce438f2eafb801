"""Steps on a Dask cluster that shares no files with the coordinator.

On the coordinator, `executor` takes a `worker_client` from the `worker_pool` for each `remote_attempt`. On the worker,
the `worker_service` runs it as a `worker_job` in a `worker_dir`. Files travel both ways in tar `archives`.
"""
