"""Writes scores.json: made-up scores, and what rliable 1.2.0 (Apache 2.0, Agarwal et al.) computes from them.

In a virtual environment of its own: pip install rliable==1.2.0 "pandas<3"; python make.py
Each result is an estimate and the two ends of its 95% interval.
"""

import json
from pathlib import Path

import numpy as np
from rliable import library, metrics

np.random.seed(0)
x = (np.random.lognormal(-0.5, 0.5, (7, 5)) * [0.3, 0.6, 1, 1, 2]).round(1)  # (runs, tasks), with ties
y = (np.random.lognormal(-0.7, 0.5, (4, 5)) * [0.3, 0.6, 1, 1, 2]).round(1)
thresholds = np.array([0.1, 0.3, 0.5, 1.0, 1.5])
four = [metrics.aggregate_iqm, metrics.aggregate_median, metrics.aggregate_mean, metrics.aggregate_optimality_gap]

results = {
    "aggregates": library.get_interval_estimates({"": x}, lambda s: np.array([f(s) for f in four]), reps=10_000),
    "profile": library.create_performance_profile({"": x}, thresholds),
    "improvement": library.get_interval_estimates({"": (x, y)}, metrics.probability_of_improvement, reps=5000),
}
record = {"x": x, "y": y, "thresholds": thresholds}
record |= {name: np.vstack([point[""], ends[""]]).T.squeeze() for name, (point, ends) in results.items()}
lines = [f' "{name}": {json.dumps(values.tolist())}' for name, values in record.items()]
Path(__file__).with_name("scores.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
