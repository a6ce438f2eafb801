"""Running steps on a Dask cluster that shares no files with the coordinator.

On the coordinator, `executor` takes a worker from the `worker_pool` for each attempt. `worker` is the code that runs on
the workers, and `transfer` has the archives and messages that pass between the two.
"""
