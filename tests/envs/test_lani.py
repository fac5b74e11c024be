"""The reader of the LANI corpus, on small files in its format."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from scripts import PVN, refused, shared_file

from folio_envs.drone import lani, templates
from folio_envs.drone.scene import Layout, Task

RECORD = {
    "id": "0", "valid": True, "config_file": "configs/0.json", "path_file": "paths/0.json", "moves": ["FF", "F", "F"],
    "instructions": ["Pass the café's well.", "wait", "then stop"], "start_rot": [110, 0, 0],
    "start_x": [233, 243, 243], "start_z": [240] * 3, "end_x": [243, 243, 253], "end_z": [240] * 3,
}  # fmt: skip
LAYOUT = {
    "landmarkName": ["Well", "Barrel", "Boat"],
    "xPos": [500, 200, 0],
    "zPos": [100, 700, 0],
    "isEnabled": [1, 1, 0],
}


def write(name, contents, **saving):
    Path("lani", name).parent.mkdir(parents=True, exist_ok=True)
    Path("lani", name).write_text(json.dumps(contents, ensure_ascii=False, indent=1), **{"encoding": "utf-8"} | saving)


def write_records(records, **saving):
    for split in ("train", "dev", "test"):
        write(f"{split}_annotations_6000.json", records, **saving)


@pytest.fixture(autouse=True)
def corpus(isolated):
    write("configs/0.json", LAYOUT)
    write("paths/0.json", {"x_array": list(range(160, 561, 10)), "z_array": [300] * 41})
    write_records([RECORD, RECORD | {"valid": False}, RECORD | {"start_x": [1]}, None])


def read(**settings):
    return lani.Corpus(Path("lani"), **settings)


@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}])
def test_units_segments_and_classes(saving):
    write_records([RECORD], **saving)
    first, last = read().splits["dev"]
    assert first.instruction == "Pass the café's well."
    assert first.start == pytest.approx((0.752, 1.410, math.radians(-20)))
    np.testing.assert_allclose([first.path[-1], last.path[0], last.path[-1]], [[1.692, 1.41]] * 2 + [[2.632, 1.41]])
    assert (read().classes, first.layout.classes) == (["Barrel", "Well"], [1, 0])


def test_what_is_skipped_is_counted():
    assert read().skipped == {"invalid records": 9, "short segments": 3}


def test_two_segments_join_and_an_annotated_path_comes_first():
    write_records([RECORD | {"end_x": [243, 248, 253]}])
    write("anno_paths/anno_curve_0.json", {"x_array": list(range(160, 561, 10)), "z_array": [310] * 41})
    _, task = read(segments=2).splits["test"]
    assert task.instruction == "wait then stop"
    np.testing.assert_allclose(task.path[[0, -1]], [[1.692, 1.457], [2.632, 1.457]])


def test_generated_tasks_read_back_from_the_older_single_file():
    tasks, records = templates.Generated("dev", 2, 0)[:], []
    for number, task in enumerate(tasks):
        (x, z), (xs, zs) = task.layout.positions.T / lani.METRES, task.path.T / lani.METRES
        names = [str(k) for k in task.layout.classes]
        write(
            f"c{number}.json", {"landmarkName": names, "xPos": list(x), "zPos": list(z), "isEnabled": [True] * len(x)}
        )
        write(f"p{number}.json", {"x_array": list(xs), "z_array": list(zs)})
        ends = {"start_x": [xs[0]], "start_z": [zs[0]], "end_x": [xs[-1]], "end_z": [zs[-1]]}
        files = {"config_file": f"c{number}.json", "path_file": f"p{number}.json", "instructions": [task.instruction]}
        records.append(RECORD | ends | files | {"moves": [], "start_rot": [90 - math.degrees(task.start[2])]})
    Path("lani/train_annotations_6000.json").unlink()
    write("annotation_results.json", dict.fromkeys(("train", "dev", "test"), records))

    for task, found in zip(tasks, read(classes=list("01234567")).splits["dev"], strict=True):
        assert (found.instruction, found.layout.classes) == (task.instruction, task.layout.classes)
        assert found.start == pytest.approx(task.start)
        np.testing.assert_allclose(found.path, task.path, atol=2e-3)


def test_a_word_names_the_class_that_it_keeps_company_with():
    def task(word, k):
        return Task(f"the {word}", Layout(np.array([[1.0, 1], [4, 4]]), [k, 99]), (1, 1, 0), np.ones((2, 2)), set())

    assert lani.align([task(f"name{k}", k) for k in range(10)]) == {f"name{k}": [k] for k in range(10)}


def test_real_layouts_load_and_a_partial_record_is_skipped():
    excerpt = json.loads(shared_file("lani/annotation_excerpt_59.json").read_bytes())
    write_records([RECORD, *excerpt])
    for path in shared_file("lani/layouts").iterdir():
        shutil.copy(path, "lani/configs/0.json")
        layout = read().splits["train"][0].layout
        assert len(layout.classes) >= 6 and 0 < layout.positions.min() < layout.positions.max() < 4.7
        assert len(layout.lake) or "lake" not in path.name
        assert read().skipped["invalid records"] == 3


def test_the_script_trains_on_it_and_remembers_its_words(capsys):
    flags = "--dataset lani --control-updates 2 --visitation-updates 2 --total-timesteps 0"
    result = PVN.train(flags)
    assert "9 invalid records" in capsys.readouterr().err and result["baseline_oracle_success_rate"] == 1
    PVN.cli("--evaluate run/last.pt --instruction 'CAFÉ, then pub'")
    assert "does not know: pub\n" in capsys.readouterr().err
    with refused("other landmarks", "--dataset"):
        PVN.cli("--evaluate run/last.pt --dataset ''")


@pytest.mark.parametrize("name", ["configs/0.json", "paths/0.json", "dev_annotations_6000.json"])
@pytest.mark.parametrize("contents", [None, b'{"xPos": [1', b"{}"])
def test_a_missing_or_damaged_file_is_named(name, contents):
    Path("lani", name).unlink()
    if contents:
        Path("lani", name).write_bytes(contents)
    with refused(name):
        PVN.train("--dataset lani")
    assert not Path("run").exists()
