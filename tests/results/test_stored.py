import csv
import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import protomotions_eval as pe
from protomotions_eval.results.stored import load_result, save_result
from tests.support.helpers import mixed_clips, mlp_policy
from tests.support.result_writers import RELEASED, made_up, saved


def assert_same_columns(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, column in expected.items():
        assert loaded[name].dtype.kind == column.dtype.kind, name
        if column.dtype.kind == "f":
            np.testing.assert_allclose(loaded[name], column, rtol=1e-8, err_msg=name)
        else:
            assert loaded[name].tolist() == column.tolist(), name


def save_again(folder, change=lambda rows: rows, encoding="utf-8", **dialect):
    file, text = folder / "episodes.csv", io.StringIO()
    csv.writer(text, **dialect).writerows(change(list(csv.reader(io.StringIO(file.read_text())))))
    file.write_bytes(text.getvalue().encode(encoding))


def test_a_scored_result_comes_back_as_it_was(tmp_path):
    settings = {"criteria": "fall,sonic", "mode": "execution", "repeats": 2}
    result = pe.score(mlp_policy(), mixed_clips(4), out=tmp_path, sim="mujoco", **settings)
    stored = load_result(tmp_path)
    assert stored.summary == json.loads(json.dumps(result.summary()))
    assert_same_columns(stored.columns, result.episodes.columns())
    assert stored.conditions.keys() == result.episodes.conditions.keys()
    assert stored.columns.keys() - load_result(tmp_path, metrics=False).columns.keys() == set(result.episodes.metrics)


def test_a_result_of_the_first_release_opens():
    stored = load_result(RELEASED)
    assert stored.summary["mode"] == "nominal"
    assert stored.columns["success"].tolist() == [False, True, True, False]
    assert stored.columns["failure_body"].tolist() == [""] * 4
    assert np.isnan(stored.columns["normalized_jerk"][0])


@given(st.lists(st.text("=+-@\t\n\r'\",; 01eé<\udcff", min_size=1, max_size=5), min_size=1, max_size=6, unique=True))
@pytest.mark.slow
def test_names_come_back_exactly(tmp_path_factory, names):
    folder = saved(tmp_path_factory.mktemp("result"), [0] * len(names), names=sorted(names))
    assert load_result(folder).columns["clip"].tolist() == sorted(names)


def test_a_text_condition_stays_text_where_a_long_stretch_is_empty(tmp_path):
    light = np.array([""] * 4500 + ["dim"])
    stored = load_result(saved(tmp_path, [1] * 4501, conditions={"light": light}))
    assert stored.conditions["light"].tolist() == light.tolist()


SPREADSHEETS = {
    "windows": {"encoding": "utf-8-sig"},
    "tabs": {"delimiter": "\t"},
    "quoted": {"quoting": csv.QUOTE_ALL},
    "decimal commas": {"delimiter": ";", "change": lambda rows: [[it.replace(".", ",") for it in row] for row in rows]},
    "sorted": {"change": lambda rows: [rows[0], *rows[:0:-1]]},
    "columns moved": {"change": lambda rows: [row[::-1] for row in rows]},
    "title and empty rows": {"change": lambda rows: [["My run"], [], *rows[:2], [""] * 40, *rows[2:], [], [""]]},
    "empty columns": {"change": lambda rows: [[*row, "", ""] for row in rows]},
    "capitals": {"change": lambda rows: [[it.upper() for it in rows[0]], *rows[1:]]},
    "true and false": {
        "change": lambda rows: [[*row[:2], {"0": "FALSE", "1": "TRUE"}.get(row[2], row[2]), *row[3:]] for row in rows]
    },
}


@pytest.mark.parametrize("spreadsheet", SPREADSHEETS)
def test_a_table_that_a_spreadsheet_saved_again_gives_the_same(tmp_path, spreadsheet):
    result = made_up([[1, 0], [0, 0], [1, 1]], conditions={"payload": np.linspace(-1, 2.5, 6)})
    save_result(result, tmp_path)
    save_again(tmp_path, **SPREADSHEETS[spreadsheet])
    assert_same_columns(load_result(tmp_path).columns, result.episodes.columns())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda rows: rows[:-1]}, "it has 2 episodes and summary.json says 3"),
        ({"change": lambda rows: [*rows[:-1], rows[1]]}, "2 distinct episodes"),
        ({"change": lambda rows: rows[:1]}, "no episodes"),
        ({"change": lambda rows: []}, "no header"),
        ({"change": lambda rows: [*rows[:-1], rows[-1][:5]]}, "line 4: it has 5 columns"),
        ({"change": lambda rows: [row[:4] + row[5:] for row in rows]}, "no column 'steps'"),
        ({"change": lambda rows: [row + row[2:3] for row in rows]}, "'success' twice"),
        ({"change": lambda rows: [*rows[:-1], ["c", "0", "maybe", *rows[-1][3:]]]}, "line 4, column 'success'"),
        ({"change": lambda rows: [*rows[:-1], ["c", "-1", *rows[-1][2:]]]}, "line 4, column 'repeat'"),
        ({"change": lambda rows: [*rows[:-1], ["c", "0", "0", *rows[-1][3:]]]}, "1 successes under protomotions-g1"),
        ({"encoding": "utf-16"}, "UTF-8"),
    ],
)
def test_a_damaged_table_is_refused(tmp_path, options, message):
    save_again(saved(tmp_path, [1, 0, 1]), **options)
    with pytest.raises(pe.InputError, match=rf"episodes\.csv: .*{message}"):
        load_result(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "not valid JSON"),
        (lambda text: "[]", "no format_version"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "upgrade"),
        (lambda text: text.replace('"num_clips": 2', '"num_clips": "2"'), "num_clips"),
        (lambda text: text.replace('"engine"', '"motor"'), "provenance.engine"),
    ],
)
def test_a_damaged_or_newer_summary_is_refused(tmp_path, change, message):
    file = saved(tmp_path, [1, 0]) / "summary.json"
    file.write_text(change(file.read_text()))
    with pytest.raises(pe.InputError, match=rf"summary\.json: .*{message}"):
        load_result(tmp_path)


def test_files_of_different_runs_or_missing_ones_are_refused(tmp_path):
    ours, other = saved(tmp_path / "a", [1, 0, 1]), saved(tmp_path / "b", [0, 0, 1])
    shutil.copy(other / "episodes.csv", ours)
    (other / "episodes.csv").unlink()
    for folder, message in ((ours, "different runs"), (other, "episodes.csv: No such file"), (tmp_path, "no summary")):
        with pytest.raises(pe.InputError, match=message):
            load_result(folder)


def test_a_provenance_of_the_wrong_type_is_refused_by_its_key(tmp_path):
    saved(tmp_path, [1, 0], versions={"torch": 2})
    with pytest.raises(pe.InputError, match=r"provenance\.versions\.torch: .*restore the file"):
        load_result(tmp_path)
