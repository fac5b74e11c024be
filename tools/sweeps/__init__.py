"""`folio-rl sweep` and `folio-rl tune`: many runs of a script, on Dask."""
