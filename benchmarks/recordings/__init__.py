"""The experts and data sets that some tasks learn from."""
