"""CSV files, manifests and lists as people save them."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import protomotions_eval as pe
from tests.support.clip_writers import ISAAC, csv_rows, dancing, names, reference, write, write_csv, write_dances

CLIP = dancing(seconds=0.2)
LINES = [",".join(map(repr, row)) for row in csv_rows(CLIP).tolist()]
TEXT = "\n".join(LINES) + "\n"
ROOT = ["x", "y", "z", "qx", "qy", "qz", "qw"]
HEADER = ",".join([*ROOT, *pe.g1().joint_names])


def numbered(label, step=1):
    return "\n".join([f"{label},{HEADER}", *(f"{i * step},{line}" for i, line in enumerate(LINES))])


SAVED = {
    "bom": "\ufeff" + TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "semicolons": TEXT.replace(",", ";"),
    "decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "tabs": TEXT.replace(",", "\t"),
    "spaces": TEXT.replace(",", " "),
    "header": f"{HEADER}\n{TEXT}",
    "title, header and units": f"Take 3, 2024\n\n{HEADER}\n{'m,' * 3}{'-,' * 4}{'rad,' * 29}\n{TEXT}",
    "labelled columns in any order": "\n".join(",".join(line.split(",")[::-1]) for line in [HEADER, *LINES]),
    "comments": f"# 2024 01 02\n{TEXT}# the end\n",
    "blank lines": "\n" + TEXT.replace("\n", "\n\n") + ",,,\n",
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in LINES),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "pandas": "\n".join(["," + ",".join(map(str, range(36))), *(f"{i},{line}" for i, line in enumerate(LINES))]),
    "frame numbers": numbered("Frame"),
    "frame numbers without a header": numbered("Frame").partition("\n")[2],
    "clock": numbered("time (s)", step=0.02),
}


@pytest.mark.parametrize("style", SAVED)
def test_a_csv_as_people_save_it_gives_the_clean_result(tmp_path, style):
    (tmp_path / "TAKE.CSV").write_bytes(SAVED[style].encode())
    assert np.array_equal(pe.load_motions(tmp_path, fps=50).qpos, reference(CLIP))


@pytest.mark.parametrize("mark", ["", "# "])
def test_a_header_tells_the_orders(tmp_path, mark):
    header = [f"{mark}root_x", "root_y", "root_z", "qw", "qx", "qy", "qz", *np.take(pe.g1().joint_names, ISAAC)]
    in_the_air = pe.Clip("high", CLIP.qpos + 4 * np.eye(36)[2], 50)
    write_csv(in_the_air, tmp_path / "a.csv", "wxyz", ISAAC, header)
    assert_allclose(pe.load_motions(tmp_path, fps=50).qpos, reference(in_the_air))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "not UTF-8 text"),
        (TEXT[:-200], "line 11 has 2. columns and line 1 has 36"),
        (TEXT[400:], "line 2 has 36 columns and line 1 has"),
        (TEXT.replace(LINES[3].split(",")[8], "#N/A"), "line 4, column 9 holds '#N/A'"),
        (TEXT.replace(LINES[3].split(",")[8], ""), "line 4, column 9 holds ''"),
        (HEADER.replace("left_knee", "left_ankle_roll") + "\n" + TEXT, "no column for the angle of left_knee_joint"),
        (TEXT.replace(LINES[3].split(",")[0], "#DIV/0!"), "line 4, column 1 holds '#DIV/0!'"),
        (numbered("frame").replace(f"4,{LINES[4]}\n", ""), "does not rise in even steps"),
        (HEADER, "no rows of numbers"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_a_csv_that_cannot_be_read_names_the_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(pe.InputError, match=f"a.csv: .*{message}"):
        pe.load_motions(tmp_path, fps=50)


RIGHT_FIRST = np.r_[6:12, 0:6, 12:15, 22:29, 15:22]
SHORT_NAMES = [name.removesuffix("_joint") for name in np.take(pe.g1().joint_names, RIGHT_FIRST)]
ANGLES = CLIP.qpos[:, 7:][:, RIGHT_FIRST]
SPELLINGS = {
    **{it: it.format for it in ("{}_pos", "q_{}", "{}_joint.pos", "g1/{}_joint/angle [rad]", "ref.{}", "qpos[{}]")},
    "upper case": lambda name: f"{name}_POSITION".upper(),
    "camel case": lambda name: "k" + name.title().replace("_", ""),
    "run together": lambda name: name.replace("_", "") + "pos",
    "spaces": lambda name: f"Joint {name.replace('_', ' ')} (rad)",
    "short sides": lambda name: name.replace("left", "L").replace("right", "R"),
    "side last": lambda name: re.sub("(left|right)_(.*)", r"\2_\1", name),
    "numbered": lambda name: f"{SHORT_NAMES.index(name)}_{name}",
}


def read_columns(folder, *groups, fps=50):
    """Saves groups of (labels, values) after the root's columns, and reads the file."""
    labels, values = zip((ROOT, csv_rows(CLIP)[:, :7]), *groups, strict=True)
    header = ",".join(label for group in labels for label in group)
    np.savetxt(folder / "a.csv", np.column_stack(values), delimiter=",", header=header, comments="")
    return pe.load_motions(folder / "a.csv", fps=fps).qpos


def labelled(pattern, values=ANGLES):
    return [pattern.format(name) for name in SHORT_NAMES], values


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_joints_are_found_by_name_however_it_is_spelt(tmp_path, spelling):
    labels = list(map(SPELLINGS[spelling], SHORT_NAMES))
    assert np.array_equal(read_columns(tmp_path, (labels, ANGLES)), reference(CLIP))


@pytest.mark.parametrize("other", ["{}_vel", "dq_{}", "{}.effort", "tau_{}", "{} (rad/s)", "qDot_{}", "q_des_{}"])
def test_other_quantities_are_not_taken_for_angles(tmp_path, other):
    others = labelled(other, ANGLES / 2)
    assert np.array_equal(read_columns(tmp_path, others, labelled("q_{}")), reference(CLIP))
    if "des" not in other:
        with pytest.raises(pe.InputError, match="no column for the angle of left_hip_pitch_joint"):
            read_columns(tmp_path, others)


def test_degrees_are_converted_where_the_header_says_so(tmp_path):
    assert_allclose(read_columns(tmp_path, labelled("{} (deg)", np.degrees(ANGLES))), reference(CLIP), atol=1e-6)


def test_numbered_labels_give_the_order_of_their_numbers(tmp_path):
    order = sorted(range(29), key=str)
    found = read_columns(tmp_path, ([f"q{joint}" for joint in order], CLIP.qpos[:, 7:][:, order]))
    assert np.array_equal(found, reference(CLIP))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([([name.replace("_pitch", "_y") for name in SHORT_NAMES], ANGLES)], "no column for the angle of left_hip_p"),
        ([([f"right_leg{i}" for i in range(29)], ANGLES)], "names joints, as in 'right_leg0'"),
        ([([*SHORT_NAMES[:-1], SHORT_NAMES[-1] + "_target"], ANGLES)], "'left_wrist_yaw_target' is an angle"),
        ([labelled("{}_real"), labelled("{}_sim")], "both 'left_hip_pitch_real' and 'left_hip_pitch_sim'"),
        ([([*SHORT_NAMES, "spare"], ANGLES)], "37 labels and its rows 36 columns"),
        ([([f"dq{i}" for i in range(29)], ANGLES)], "'dq0' is where a position or an angle is expected"),
    ],
)
def test_a_header_that_cannot_be_matched_is_refused_and_never_ignored(tmp_path, groups, message):
    with pytest.raises(pe.InputError, match=f"a.csv: .*{message}"):
        read_columns(tmp_path, *groups)


def test_a_sonic_folder_follows_its_header_too(tmp_path):
    folder = write(CLIP, tmp_path, "sonic_root_only")
    np.savetxt(folder / "joint_pos.csv", ANGLES, delimiter=",", header=",".join(SHORT_NAMES), comments="")
    assert_allclose(pe.load_motions(folder).qpos, reference(CLIP), atol=1e-6)


@pytest.mark.parametrize(
    ("label", "times"),
    [
        ("time", np.arange(11) / 50),
        ("Time (ms)", np.arange(11) * 20),
        ("t_sec", 3 + np.arange(11) / 50),
        ("timestamp", 1.7e9 + np.arange(11) / 50),
        ("timestamp", 1.7e18 + np.arange(11) * 2e7),
    ],
)
def test_a_time_column_gives_the_rate_and_refuses_a_flag_that_contradicts_it(tmp_path, label, times):
    groups = labelled("{}"), ([label], times)
    for fps in (None, 50):
        assert np.array_equal(read_columns(tmp_path, *groups, fps=fps), reference(CLIP))
    with pytest.raises(pe.InputError, match="time column gives 50 fps and the stated rate is 30 fps"):
        read_columns(tmp_path, *groups, fps=30)


def test_rounded_times_agree_with_their_rate_and_frame_numbers_give_none(tmp_path):
    at_30 = reference(pe.Clip("slow", CLIP.qpos, 30))
    for times, fps in [((np.arange(11) / 30).round(3), None), ((np.arange(11) / 30).round(2), 30), (np.arange(11), 30)]:
        assert np.array_equal(read_columns(tmp_path, labelled("{}"), (["t"], times), fps=fps), at_30)
    with pytest.raises(pe.InputError, match="stores no frame rate"):
        pe.load_motions(tmp_path)
    (tmp_path / "a.csv").write_text(numbered("", step=0.02).partition("\n")[2])
    with pytest.raises(pe.InputError, match="time column gives 50 fps"):
        pe.load_motions(tmp_path, fps=60)


MANIFEST = "motions:\n  - file: clips/dance0.npz\n    weight: 2.5\n  - file: clips/dance1.npz\n"
MANIFESTS = {
    "plain": MANIFEST,
    "bom and crlf": "\ufeff" + MANIFEST.replace("\n", "\r\n"),
    "comments and blank lines": "# My clips\n---\n" + MANIFEST.replace("\n", "  # note\n\n"),
    "backslashes": MANIFEST.replace("/", "\\"),
    "scientific and quoted": MANIFEST.replace("2.5", "'25e-1'"),
    "a bare list": "- {file: clips/dance0.npz, weight: 2.5}\n- clips/dance1.npz\n",
    "TWIST2's": "root_path: clips\n" + MANIFEST.replace("clips/", "") + "    description: a walk\n",
    "ProtoMotions'": MANIFEST + "    fps: 120.0\n    idx: 1\n",
}


@pytest.mark.parametrize("style", MANIFESTS)
def test_a_manifest_as_people_save_it_gives_the_clean_result(tmp_path, style):
    write_dances(tmp_path / "clips", 3)
    (tmp_path / "LIST.YML").write_bytes(MANIFESTS[style].encode())
    library = pe.load_motions(tmp_path / "LIST.YML")
    assert (names(library), library.weights.tolist()) == (["dance0", "dance1"], [2.5, 1.0])
    assert library.steps.tolist() == [10, 11]


def test_a_manifest_states_conventions_for_all_and_for_each(tmp_path):
    write(dancing(0, 1, 30), tmp_path, "unitree.csv")
    write(dancing(1, 1, 120), tmp_path, "bones.csv")
    entries = "- unitree.csv\n- {file: bones.csv, fps: 120, name: 007, trim_start: 12, trim_end: 48}"
    (tmp_path / "a.yaml").write_text(f"fps: 30\nmotions:\n{entries}")
    library = pe.load_motions(tmp_path / "a.yaml", fps=60)
    assert (names(library), library.steps.tolist()) == (["007", "unitree"], [25, 50])
    assert_allclose(library.clip(0).qpos, reference(dancing(1, 1, 120).window(12, 61)), atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a list of clips"),
        ("seed: 1", "not a list of clips"),
        ("motions:\n\t- a.npz", "not valid YAML"),
        (MANIFEST.replace("weight", "wieght"), "entry 1: unknown key 'wieght'; did you mean 'weight'"),
        (MANIFEST.replace("2.5", "-1"), "entry 1: weight: .* greater than or equal to 0"),
        (MANIFEST.replace("2.5", "2,5"), "entry 1: weight: .* valid number"),
        (MANIFEST.replace("- file: clips/dance1", "  file: clips/dance1"), "line 4: this block repeats the key 'file'"),
        (MANIFEST + "  - weight: 1", "entry 3 names no file"),
        (MANIFEST + "    sub_motions: [{timings: {start: 1}}]", "use trim_start and trim_end"),
        ("motions: [a.yaml]", "does this one name itself"),
        ("- " * 100_000, "nests deeper than the limit"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_manifest_that_cannot_be_read_names_the_cause(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(pe.InputError, match=f"a.yaml: .*{message}"):
        pe.load_motions(tmp_path / "a.yaml")


def test_a_text_list_takes_paths_relative_to_itself(tmp_path):
    write_dances(tmp_path / "clips", 4)
    lines = ["\ufeff# chosen", "clips/dance0.npz ", "", '"clips\\dance1.npz"', 'clips/*3.npz\t{"weight": 0}']
    (tmp_path / "a.txt").write_bytes("\r\n".join(lines).encode())
    library = pe.load_motions(tmp_path / "a.txt")
    assert (names(library), library.weights.tolist()) == (["dance0", "dance1", "dance3"], [1, 1, 0])
