"""Steps on a Dask cluster that shares no files with the coordinator.

On the coordinator, `workshop` takes a `link` to a free worker from the `roster`. At the link's far end an `outpost`
carries the attempt out as a `job`, in a folder from `depot`. Files travel both ways as a `parcel`.
"""
