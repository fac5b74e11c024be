"""benchmarks/planted_bugs.py can still find the code that each of its faults replaces."""

import tomllib

from scripts import PHASES, PVN, ROOT, SCRIPTS, only


@only([*SCRIPTS, PVN, *PHASES])
def test_each_fault_has_exactly_one_place(script):
    source = script.path.read_text()
    faults = tomllib.loads((ROOT / f"benchmarks/faults/{script.name}.toml").read_text())
    assert faults
    for fault, (correct, faulty) in faults.items():
        assert source.count(correct) == 1, fault
        compile(source.replace(correct, faulty), script.name, "exec")
