"""YAML in configs and in `--set`: names keep their text, numbers stay numbers, and no file gives a traceback."""

import argparse
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from motion_lib.errors import InputError
from motion_lib.yaml_files import MAX_DEPTH, load_yaml
from protomotions_eval.cli.settings import overrides
from protomotions_eval.tasks.config import ScoreConfig
from protomotions_eval.utils.config import read_yaml
from protomotions_eval.workflows.config import SweepConfig

NAMES = ["010", "07_12", "1.10", "1e3", "1.0e+3", "no", "on", "True", "12:30", "2024-01-05", "2024-13-01", "0x1F"]
NAMES += ["0x_", "+1", ".inf", "="]


def from_file(folder, text, schema=ScoreConfig):
    (folder / "config.yaml").write_text(text)
    return schema.load(folder / "config.yaml")


def from_set(*assignments):
    return ScoreConfig.load(overrides=overrides(argparse.Namespace(set=assignments)))


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_text(tmp_path, name):
    config = from_file(tmp_path, f"exclude: [{name}]\nonly: {name}\nmotions:\n- {name}\nrobot: {name}")
    assert (config.exclude, config.only, config.motions, config.robot) == ((name,), (name,), (Path(name),), Path(name))
    assert from_set(f"exclude=[{name}]", f"only={name}", f"motions={name}", f"robot={name}") == config


@pytest.mark.parametrize("name", [*NAMES, "null", "~"])
def test_a_label_keeps_its_text(tmp_path, name):
    text = f"checkpoints:\n  {name}: a.onnx\ncontracts:\n  {name}: 500\nexclude: [{name}]"
    config = from_file(tmp_path, text, SweepConfig)
    assert config.checkpoints == (f"{name}=a.onnx",)
    assert (config.contracts, config.exclude) == ({name: Path("500")}, (name,))


def test_a_rule_and_a_mode_keep_their_names(tmp_path):
    config = from_file(tmp_path, "criteria: [{name: 1.10, limits: {gt_error: 1.10}}]\nmode: {name: no, mass: 1.10}")
    assert (config.criteria[0].name, config.criteria[0].limits) == ("1.10", {"gt_error": 1.1})
    assert (config.mode.name, config.mode.mass) == ("no", (1.1, 1.1))


@pytest.mark.parametrize(
    "line",
    [
        *("seed: 7", "seed: 0x1F", "seed: 1_000", "seed: +3", "max_steps: 1.0e+3", "max_steps: null", "max_steps: ~"),
        *("fps: 29.97", "start_lift: .05", "start_lift: 5e-2", "only:", "skip_bad: yes", "skip_bad: True"),
        *("shrink: off", "shrink: false", "shrink: 0", "room: {contacts: 99}"),
        "mode: {name: a, payload: -1, friction: [0.5, 2], sensor_noise: {joint_pos: 0.01}}",
        "mode: {<<: [{mass: 2}, {mass: 3, payload: 1, friction: 2}], name: a, friction: 3}",
        "mode: {name: a, mass: &wide [0.5, 2], friction: *wide}",
    ],
)
def test_numbers_and_booleans_mean_what_they_do_to_pyyaml(tmp_path, line):
    expected = ScoreConfig.model_validate(yaml.safe_load(line))
    assert from_file(tmp_path, line) == expected == from_set(line.replace(":", "=", 1))


def test_a_modes_file_keeps_its_name(tmp_path):
    (tmp_path / "mode.yaml").write_text("name: 1.10\nmass: 1.10")
    assert from_set(f"mode={tmp_path / 'mode.yaml'}").mode.name == "1.10"


def test_a_key_cannot_be_set_twice():
    with pytest.raises(InputError, match="--set exclude is given twice"):
        from_set("exclude=a", "exclude=b")


def test_a_leading_zero_is_not_octal(tmp_path):
    assert from_file(tmp_path, "seed: 010").seed == from_set("seed=010").seed == 10
    assert from_file(tmp_path, "seeds: [010, 08]", SweepConfig).seeds == (10, 8)


def bomb(level):
    return "a0: &a0 {x: y}\n" + "".join(f"a{n}: &a{n} {level.replace('@', f'*a{n - 1}')}\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exclude: [a]\nfps: 30\nexclude: [b]", "line 3: this block repeats the key 'exclude'"),
        ("room: {contacts: 1, 'contacts': 2}", "repeats the key 'contacts'"),
        ("seed: 2024-13-01", "seed: Input should be a valid integer"),
        ("seed: !!int 0x_", "seed: Input should be a valid integer"),
        ("seed: 12:30", "seed: Input should be a valid integer"),
        ("seed: no", "seed: Input should be a valid integer"),
        ("seed: " + "9" * 5000, "seed: Input should be a finite number"),
        ("fps: 0x" + "f" * 5000, "fps: Input should be a valid number"),
        ("only: [walk: 2]", "only.0: Input should be a valid string"),
        ("only: " + "[" * 500 + "]" * 500, "nests deeper"),
        ("only: " + "[" * 100_000, "not valid YAML"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(MAX_DEPTH)), "nests deeper"),
        (bomb("[@, @, @]"), "aliases repeat"),
        (bomb("{<<: [@, @, @]}"), "aliases repeat"),
        ("only: &a [*a]", "repeats nothing above it"),
        ("only: *walk", "in quotes"),
        ("only: !walk", "in quotes"),
        ("only: !!python/name:os.getcwd", "is not supported"),
        ("<<: 3", "merges a mapping"),
        ("[a]: b", "a key must be a name"),
        ("seed: 1\n---\nseed: 2", "a second document"),
        ("seed: \0", "not valid YAML"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_yaml_is_refused_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError, match=f"config.yaml: .*{message}"):
        from_file(tmp_path, text)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab01_:. -\n<~")
documents = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text("a1 <"), inner))


@settings(derandomize=True, deadline=None, database=None)
@given(documents, st.booleans())
def test_typed_reading_gives_back_what_pyyaml_wrote(document, flow):
    shared = {"first": document, "again": document}  # PyYAML writes the second as an alias.
    assert load_yaml(yaml.dump(shared, default_flow_style=flow), typed=True) == shared


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*"[]{},?\n", ": ", "- ", "<<", "&a ", "*a ", "!!int ", "!!set ", *NAMES])), st.booleans()
)
def test_any_text_gives_plain_data_or_an_input_error(pieces, typed):
    try:
        content = load_yaml("".join(pieces), typed=typed)
    except InputError as error:
        assert str(error).startswith("not valid YAML")
    else:
        assert isinstance(content, dict | list | str | int | float | None)


def test_python_tags_are_plain_data_when_typed():
    text = yaml.dump({"function": json.loads, "pair": (1, 2.5), "part": slice(None, 2)})
    assert load_yaml(text, typed=True) == {"function": "json.loads", "pair": [1, 2.5], "part": [None, 2, None]}


def test_the_packages_own_files_read_as_pyyaml_reads_them():
    files = list((Path(__file__).parents[2] / "protomotions_eval").rglob("*.yaml"))
    assert files
    assert [read_yaml(file) for file in files] == [yaml.safe_load(file.read_text()) for file in files]
