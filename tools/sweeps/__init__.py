"""`folio-rl sweep` and `folio-rl tune`: many runs of a script, on Dask.

A script is driven through its flags, its output and its files, so it may be a copy from any version. Nothing here
imports folio_envs, as such a copy has its own.
"""

# In the folder of a search.
STUDY = "study.db"
TRIALS = "trials"
