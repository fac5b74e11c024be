"""Our learning curves, drawn over the published ones."""
