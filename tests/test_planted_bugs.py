"""The faults that benchmarks/planted_bugs.py plants still fit the scripts."""

import tomllib

from scripts import ROOT


def test_each_fault_has_one_place():
    for script, faults in tomllib.loads((ROOT / "benchmarks/planted_bugs.toml").read_text()).items():
        source = (ROOT / f"{script}.py").read_text()
        for fault, (correct, faulty) in faults.items():
            assert source.count(correct) == 1, (script, fault)
            compile(source.replace(correct, faulty), fault, "exec")
