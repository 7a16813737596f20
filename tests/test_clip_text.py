"""CSV files, manifests and lists as people save them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import protomotions_eval as pe
from tests.clip_writers import ISAAC, csv_rows, dancing, names, reference, write, write_csv, write_dances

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
        (HEADER.replace("left_knee", "left_ankle_roll") + "\n" + TEXT, "it names left_knee_joint 0 times"),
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
        ("motions: []", "names no clips"),
        ("motions:\n\t- a.npz", "not valid YAML"),
        (MANIFEST.replace("weight", "wieght"), "entry 1: unknown key 'wieght'; did you mean 'weight'"),
        (MANIFEST.replace("2.5", "-1"), "entry 1: weight: .* greater than or equal to 0"),
        (MANIFEST.replace("2.5", "2,5"), "entry 1: weight: .* valid number"),
        (MANIFEST.replace("- file: clips/dance1", "  file: clips/dance1"), "line 2 repeats a key"),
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
