"""The pages, driven in headless Chromium."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pytest
from scipy import stats

import protomotions_eval as pe
from motion_lib.defects import Defect
from protomotions_eval.cli import main
from protomotions_eval.rendering.video import write_image, write_video
from protomotions_eval.reporting.compare import compare
from protomotions_eval.reporting.report import result as result_page
from protomotions_eval.reporting.report import write_report, write_sweep_report
from protomotions_eval.results.media import MediaItem, add_media, media_path, read_media
from tests.support.helpers import mixed_clips, mlp_policy, swaying
from tests.support.policy_exports import export
from tests.support.result_writers import RELEASED, made_up, saved, saved_sweep
from tests.support.task_helpers import START, Playing

pytestmark = pytest.mark.slow

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = ["</script><script>document.title='run'</script>", "<img src=x onerror=alert(1)>", "<!--<script>", "=1+1"]
NUDGED = {"evaluator": {"start_nudge": 1e-4}}
LONG = "g1_tracking_flat-2026-01-02_10-11-12_wide_randomisation_{}_history-model_2000"


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not os.environ.get("CI"):
        pytest.importorskip("playwright")
        if chromium is None:
            pytest.skip("Chromium is not on PATH")
    assert chromium, "CI must install Chromium"
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE, "--disable-sync", "--no-first-run"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page. The test fails if one logs anything, opens a dialog, or asks for more than its media."""
    page, complaints = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda it: complaints.append(it))

    def check(request):
        url = request.url
        own = url.startswith(tmp_path.as_uri()) and (request.is_navigation_request() or "/media/" in url)
        if not own and not url.startswith("data:"):  # Chromium's own video controls are such pictures.
            complaints.append(url)

    def visit(path):
        page.goto(path.as_uri())
        return page

    page.on("request", check)
    visit.complaints = complaints
    yield visit
    page.close()
    assert not complaints


def column(page, title):
    index = page.locator("#table th:visible").all_inner_texts().index(title) + 1
    return page.locator(f"#table td:nth-child({index})").all_text_contents()


def sort_by(page, title):
    page.locator("#table th").get_by_text(title, exact=True).click()


def exact_interval(successes, episodes):
    low, high = stats.binomtest(successes, episodes).proportion_ci()
    return f"{100 * low:.1f} to {high:.1%}"


def add_picture(folder, caption):
    write_image(file := media_path(folder, "seen", ".png"), np.full((32, 48, 3), 40, np.uint8))
    add_media(folder, [MediaItem(file=file.name, caption=caption)])


def add_video(folder, clip, repeat=0):
    write_video(file := media_path(folder, clip, ".mp4"), [np.zeros((32, 48, 3), np.uint8)] * 2, 10)
    add_media(folder, [MediaItem(file=file.name, caption="", clip=clip, repeat=repeat)])


def test_the_page_shows_what_was_scored(tmp_path, visit):
    result = pe.score(
        mlp_policy(), mixed_clips(), out=tmp_path, sim="mujoco", criteria="protomotions-g1,phc", repeats=1
    )
    summary, columns = result.summary(), result.episodes.columns()
    page = visit(write_report(tmp_path, result))
    assert page.inner_text(".headline") == "60.0%"
    assert f"95% interval {exact_interval(6, 10)}" in page.inner_text("#headline")
    for row, (name, rule) in zip(page.locator("#rules tbody tr").all(), summary["rules"].items(), strict=True):
        assert row.inner_text().split()[:2] == [name, f"{rule['success_rate']:.1%}"]
    assert page.inner_text(".bodies table").split() == ["torso_link", "4"]
    assert summary["provenance"]["checkpoint_sha256"] in page.inner_text("#provenance")
    assert f"From {summary['provenance']['contract_source']}, at 50 Hz" in page.inner_text("#provenance")
    assert column(page, "Result") == ["failure"] * 4 + ["success"] * 6

    sort_by(page, "Clip")
    assert column(page, "Clip") == columns["clip"].tolist()
    assert column(page, "Body") == columns["failure_body"].tolist()
    assert column(page, "Ended at (s)") == [f"{steps / 50:.2f}" for steps in columns["steps"]]
    page.get_by_label("All columns").check()
    assert list(map(float, column(page, "mpjpe_g (mm)"))) == pytest.approx(columns["mpjpe_g"], rel=0.005)
    for _ in range(2):  # Empty cells are last either way.
        sort_by(page, "normalized_jerk")
        cells = column(page, "normalized_jerk")
        assert cells[0] and not cells[-1]

    text = page.inner_text("main").split("Clips")[0]
    assert visit(write_report(tmp_path)).inner_text("main").split("Clips")[0] == text


def test_a_hundred_thousand_rows_are_sorted_filtered_and_paged(tmp_path, visit):
    result = made_up(np.arange(100_000) % 10 != 3)
    columns, file = result.episodes.columns(), write_report(tmp_path, result)
    page = visit(file)
    assert file.stat().st_size < 8e6
    assert page.inner_text("#shown") == "1 to 25 of 100,000"
    assert page.locator("*").count() < 2000

    errors = columns["local_pos_error"].astype(np.float32)
    for sign in (1, -1):
        sort_by(page, "local_pos_error (m)")
        order = np.lexsort((np.where(columns["success"], 0, columns["steps"]), columns["success"], sign * errors))
        order = order[~np.isnan(errors[order])]
        assert column(page, "Clip") == columns["clip"][order[:25]].tolist()
    page.click("#next")
    assert column(page, "Clip") == columns["clip"][order[25:50]].tolist()

    page.get_by_label("All results").select_option("failure")
    assert page.inner_text("#shown") == "1 to 25 of 10,000"
    page.get_by_label("Any body").select_option("torso_link")
    assert page.inner_text("#shown").endswith(f" {(columns['failure_body'] == 'torso_link').sum():,}")
    page.get_by_label("Any body").select_option(index=0)
    page.fill("#page", "9999")
    page.press("#page", "Enter")
    assert page.inner_text("#shown") == "9,976 to 10,000 of 10,000"
    page.fill("#search", "CLIP09999")
    assert column(page, "Clip") == ["clip099993"]
    page.fill("#search", "no such clip")
    assert page.inner_text("#shown") == "No rows"


def test_past_the_tables_limit_it_keeps_the_worst_and_says_so(tmp_path, visit, monkeypatch):
    monkeypatch.setattr(result_page, "MAX_ROWS", 2)
    page = visit(write_report(saved(tmp_path, [1, 0, 1, 0])))
    assert column(page, "Result") == ["failure"] * 2
    assert "The 2 episodes that did worst" in page.inner_text("main")


def test_names_like_markup_or_formulas_stay_text(tmp_path, visit):
    tag, names = MARKUP[1], sorted(MARKUP)
    drawn = {tag: np.array(MARKUP * 8)}
    folders = [
        saved(tmp_path / label, np.full((4, 8), success), names=names, conditions=drawn, mode=tag, checkpoint=tag)
        for label, success in ((tag, False), ("javascript:alert(1)#?", True))
    ]
    pages = [write_report(folder) for folder in folders]
    compare(folders, out=tmp_path, max_lost=0)
    for file in (pages[0], tmp_path / "report.html"):
        page = visit(file)
        assert sorted(set(column(page, "Clip"))) == names
        assert tag in page.inner_text(".factor h3")
        assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
        assert page.title().endswith("protomotions-eval")
    page.locator("a.score").first.click()
    assert unquote(page.url) == f"file://{pages[1]}"


def test_the_page_runs_no_script_but_its_own(tmp_path, visit):
    file = write_report(saved(tmp_path, [1]))
    file.write_text(file.read_text().replace("<main>", f"<main>{MARKUP[0]}"))
    assert visit(file).title() != "run"
    assert "Content Security Policy" in visit.complaints.pop().text


def test_sensitivity_shows_the_planted_factor(tmp_path, visit):
    rng = np.random.default_rng(0)
    drawn = {"mass": rng.random(400), "friction": rng.random(400), "payload": np.zeros(400)}
    page = visit(write_report(saved(tmp_path, (drawn["friction"] > 0.3).reshape(50, 8), conditions=drawn)))
    assert page.locator(".factor h3").all_inner_texts() == ["friction factor", "mass factor"]
    assert page.locator(".factor.found h3").all_inner_texts() == ["friction factor"]
    heights = [dot.bounding_box()["y"] for dot in page.locator(".factor.found .dot").all()]
    assert heights[0] > heights[-1] + 50


def test_videos_and_pictures_are_shown_and_linked(tmp_path, visit):
    sweep = saved_sweep(tmp_path, {"a": [0, 1]}, seeds=[0])
    frames = [np.full((32, 48, 3), 40 * i, np.uint8) for i in range(4)]
    for mode in ("nominal", "execution"):
        run = sweep / "a" / mode / "seed_0"
        write_image(picture := media_path(run, "seen", ".png"), frames[1])
        write_video(video := media_path(run, "fall", ".mp4"), frames, 10)
        filmed = MediaItem(file=video.name, caption=MARKUP[1], clip="clip000000", repeat=0, success=False)
        gone = MediaItem(file="removed.png", caption="")
        add_media(run, [MediaItem(file=picture.name, caption=f"seen in {mode}"), filmed, gone])

    page = visit(write_report(run))
    page.wait_for_function("() => document.querySelector('video').videoWidth === 48")
    assert MARKUP[1] in page.locator("figcaption").last.inner_text()
    assert page.locator("#table tr", has_text="clip000000").locator("a").evaluate("link => link.href") == video.as_uri()
    assert page.locator("#table a").count() == 1

    page = visit(write_sweep_report(sweep))
    page.locator("img").first.scroll_into_view_if_needed()
    page.wait_for_function("() => [...document.images].every(image => image.naturalWidth === 48)")
    assert page.locator("figcaption").all_inner_texts() == ["seen in nominal", "seen in execution"]
    left, right = (image.bounding_box() for image in page.locator("img").all())
    assert left["y"] == right["y"]


def test_a_sweeps_page_ranks_lists_errors_and_links_its_runs_after_a_move(tmp_path, visit):
    old, new = np.arange(40) < 20, np.arange(40) >= 2
    write_sweep_report(saved_sweep(tmp_path / "sweep", {"first": old, "second": new}, errors={"third": MARKUP[0]}))
    page = visit((tmp_path / "sweep").rename(tmp_path / "moved") / "report.html")
    assert page.inner_text("h1") == "Sweep of 3 checkpoints"
    assert page.locator("#overview .label").all_inner_texts() == ["second", "first"]
    assert "second is clearly best" in page.inner_text("#overview")
    assert "\N{MINUS SIGN}45.0" in page.inner_text("#ranking")
    assert MARKUP[0] in page.inner_text("#errors")
    assert page.locator(".sensitivity h2").all_inner_texts() == ["Sensitivity in execution"]

    page.get_by_label("All modes").select_option("nominal")
    page.get_by_label("Gained or lost").select_option("Lost by second")
    assert column(page, "Clip") == ["clip000000", "clip000001"]
    page.get_by_label("Gained or lost").select_option("Gained by second")
    assert page.inner_text("#shown") == "1 to 20 of 20"
    page.locator("a.score").first.click()
    assert page.inner_text(".headline") == "95.0%"


def test_pages_with_little_to_show(tmp_path, visit):
    assert visit(write_report(shutil.copytree(RELEASED, tmp_path / "old"))).inner_text(".headline") == "50.0%"
    assert visit(write_report(saved(tmp_path / "one", [1]))).locator("#failures").count() == 0
    assert visit(write_report(saved(tmp_path / "near", np.arange(5000) > 0))).inner_text(".headline") == "99.98%"
    compare([tmp_path / "one", tmp_path / "one"], out=tmp_path / "same")
    assert visit(tmp_path / "same/report.html").inner_text("#shown") == "No rows"
    assert "no weights" in visit(write_sweep_report(saved_sweep(tmp_path, {}, errors={"a": "no weights"}))).content()


def test_a_tasks_page_speaks_of_episodes(tmp_path, visit):
    page = visit(write_report(saved(tmp_path, [1, 0], task={"name": "touch", "blind": True})))
    assert column(page, "Episode") == ["clip000001", "clip000000"]
    assert "touch" in page.inner_text("header")
    assert "black images" in page.inner_text(".notes")
    assert "clips" not in page.inner_text("main").lower()


def view_of(page):
    """All that the long table and its controls show."""
    controls = page.locator("#table :is(input, select)").evaluate_all("all => all.map(it => [it.value, it.checked])")
    return controls, page.inner_text("#table table"), page.inner_text("#shown"), page.locator("[aria-sort]").count()


def test_back_from_a_run_returns_to_the_filtered_rows(tmp_path, visit):
    old, new = np.arange(18) == 0, np.arange(18) > 0
    page = visit(write_sweep_report(saved_sweep(tmp_path, {"a": old, "b": new}, modes=["nominal"], seeds=[0])))
    assert page.inner_text("#shown") == "1 to 18 of 18"
    page.get_by_label("Gained or lost").select_option("Lost by b")
    page.locator("a.score").first.click()
    page.wait_for_selector(".headline")
    page.go_back()
    assert page.get_by_label("Gained or lost").input_value() == "Lost by b"
    assert column(page, "Clip") == ["clip000000"]


def test_back_from_a_video_and_a_reload_keep_the_search_menus_order_and_page(tmp_path, visit):
    add_video(saved(tmp_path, np.arange(300) % 2), "clip000040")
    page = visit(write_report(tmp_path))
    untouched = view_of(page)
    page.fill("#search", "clip0000")
    page.get_by_label("All results").select_option("failure")
    page.get_by_label("All columns").check()
    for _ in range(2):
        sort_by(page, "Clip")
    page.click("#next")
    chosen = view_of(page)
    assert page.inner_text("#shown") == "26 to 50 of 50"

    page.get_by_role("link", name="play").click()
    page.wait_for_url("**/*.mp4")
    page.go_back()
    assert view_of(page) == chosen
    page.reload()
    assert view_of(page) == chosen

    # The folder is scored again, and the menu no longer has the chosen option.
    write_report(saved(tmp_path, np.ones(300)))
    page.reload()
    assert page.inner_text("#shown") == "26 to 50 of 100"
    write_report(saved(tmp_path, np.arange(300) % 2))
    page.goto("about:blank")
    assert view_of(visit(tmp_path / "report.html")) == untouched


def test_failures_are_listed_by_their_seconds(tmp_path, visit):
    result = made_up(np.arange(24) % 6 == 0)
    page = visit(write_report(tmp_path, result))
    columns = result.episodes.columns()
    seconds, progress = (columns[name][~columns["success"]] for name in ("steps", "progress"))
    assert list(map(float, column(page, "Ended at (s)")))[:20] == sorted(seconds / 50)
    assert seconds[progress.argsort()].tolist() != sorted(seconds)


def test_the_first_failure_is_filmed_and_the_pages_command_films_another(tmp_path, visit, monkeypatch):
    monkeypatch.setattr("protomotions_eval.workflows.videos.VideoComposer.steps_shown", lambda *_: np.arange(1, 3))
    monkeypatch.chdir(tmp_path)
    export("policy.onnx", action_mode="reference_residual")
    Path("clips").mkdir()
    # The earliest failure is at the largest share of its clip, and its name is the last.
    for name, steps, lifted_from in (("-it's $HOME", 200, 24), ("middle", 60, 16), ("short", 16, 8)):
        qpos = swaying(0, steps).qpos.copy()
        qpos[lifted_from:, 2] += 0.06 * np.arange(len(qpos) - lifted_from).clip(max=8)
        np.savetxt(f"clips/{name}.csv", qpos, delimiter=",")
    command = ["score", "policy.onnx", "--motions", "clips", "--fps", "50", "--quat-order", "wxyz", "--sim", "mujoco"]
    assert main([*command, "--repeats", "2", "--out", "out", "--videos", "1"]) == 0
    page = visit(tmp_path / "out/report.html")
    assert column(page, "Clip") == ["short"] * 2 + ["middle"] * 2 + ["-it's $HOME"] * 2
    assert column(page, "Video") == ["play"] + ["replay"] * 5

    page.get_by_role("button", name="replay").last.click()
    copied = page.evaluate("getSelection().toString()")
    split = f"printf '%s\\n' {copied}"
    program, *arguments = subprocess.run(
        ["sh", "-c", split], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    monkeypatch.chdir("out")
    assert program == "protomotions-eval" and main(arguments) == 0
    assert [(item.clip, item.repeat) for item in read_media(".")] == [("short", 0), ("-it's $HOME", 1)]
    page.reload()
    assert column(page, "Video") == ["play", *["replay"] * 4, "play"]


def test_a_task_films_the_failure_that_heads_its_table(tmp_path, visit):
    lying = START.copy()
    lying[2:7], lying[7:] = (0.1, 0.5**0.5, 0, 0.5**0.5, 0), 1.5

    class LyingDown(Playing):
        """In the first episode it stands for longer before it lies down."""

        def reset(self, slots, seeds):
            self.ages |= {slot: 20 * (slot > 0) for slot in slots}

    policy = LyingDown(np.array([START] * 21 + [lying]))
    pe.score_task("navigate", policy, out=tmp_path, episodes=2, num_envs=2, image_size=16, sim="mujoco")
    page = visit(tmp_path / "report.html")
    assert column(page, "Reason") == ["fall"] * 2 and column(page, "Episode")[0].endswith("00001")
    assert column(page, "Video") == ["playplay", ""]
    assert "replay" not in page.inner_text("main")


def test_in_a_task_the_cap_cuts_short_only_timeouts(tmp_path, visit):
    options = {"mode": "vision", "episodes": 4, "image_size": 16, "sim": "mujoco", "max_steps": 48, "media": False}
    columns = pe.score_task("touch", "expert", out=tmp_path, **options).episodes.columns()
    page, timeouts = visit(tmp_path / "report.html"), (columns["failure"] == "timeout").sum()
    assert 0 < timeouts < 4 == columns["capped"].sum()
    assert f"cut {timeouts} episode" in page.inner_text(".notes")


def test_the_cap_cuts_short_only_episodes_that_were_still_running(tmp_path, visit):
    falling, lasting, brief = swaying(0, 40, rise=3.5), swaying(1, 40), swaying(2, 6)
    pe.score(mlp_policy(), [falling, lasting, brief], out=tmp_path, sim="mujoco", max_steps=20, repeats=1)
    columns = pe.load_result(tmp_path).columns
    assert (columns["capped"].tolist(), columns["success"].tolist()) == ([True, True, False], [False, True, True])
    assert "The cap of 20 steps cut 1 episode short." in visit(tmp_path / "report.html").inner_text(".notes")

    # Release 0.2.0 stored the number of episodes whose clips are longer than the cap.
    summary = tmp_path / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"num_capped": 2}))
    assert "cut 1 episode short" in visit(write_report(tmp_path)).inner_text(".notes")
    pe.score(mlp_policy(), [falling], out=tmp_path, sim="mujoco", max_steps=20, repeats=1)
    page = visit(tmp_path / "report.html")
    assert "cut" not in page.inner_text(".notes") and "end or cap" in page.inner_text("#failures")


def test_the_defects_filter_finds_a_clip_under_each_of_its_defects(tmp_path, visit):
    result, kinds = made_up([1] * 4), [["jump"], ["jump", "under_floor"], ["under_floor"], []]
    clips = [
        replace(clip, defects=tuple(Defect(kind, "") for kind in own))
        for clip, own in zip(result.episodes.clips, kinds, strict=True)
    ]
    page = visit(write_report(tmp_path, replace(result, episodes=replace(result.episodes, clips=clips))))
    expected = {"jump": [0, 1], "under_floor": [1, 2], "With a defect": [0, 1, 2], "Without defects": [3]}
    for option, rows in expected.items():
        page.get_by_label("Any defects").select_option(option)
        assert column(page, "Clip") == [clips[row].name for row in rows]
        assert column(page, "Defects") == [" ".join(kinds[row]) for row in rows]


# For each text that holds the word, whether its first and last letters are both on top at their own places.
IS_READABLE = """(root, word) => {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), found = [];
  while (walker.nextNode()) {
    const text = walker.currentNode, start = text.data.indexOf(word), parent = text.parentElement;
    if (start < 0 || !parent.checkVisibility() || parent.closest("select, svg")) continue;
    window.scrollBy(0, parent.getBoundingClientRect().top - 100);
    found.push([start, start + word.length - 1].every((place) => {
      const letter = new Range();
      letter.setStart(text, place);
      letter.setEnd(text, place + 1);
      const { x, y, width, height } = letter.getBoundingClientRect();
      return parent.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }));
  }
  return found;
}"""


def long_named_sweep(folder):
    labels, names = [LONG.format(it) for it in ("long", "short", "no")], [LONG.format(i) for i in range(30)]
    success = {label: np.arange(30) >= 9 * i for i, label in enumerate(labels)}
    return write_sweep_report(saved_sweep(folder, success, names=names)), labels, names


@pytest.mark.parametrize("width", [400, 1280])
def test_long_labels_and_clip_names_are_shown_whole(tmp_path, visit, width):
    file, labels, names = long_named_sweep(tmp_path)
    page = visit(file)
    page.set_viewport_size({"width": width, "height": 800})
    page.get_by_text("Pair by pair").click()
    for part, word in [
        *((part, label) for part in ("#overview", "#ranking", ".sensitivity") for label in labels),
        ("#table", names[10]),
    ]:
        assert set(page.locator(part).evaluate(IS_READABLE, word)) == {True}, part
    assert page.evaluate("document.documentElement.scrollWidth") == width
    if width > 1000:
        assert all(page.locator("#table thead").evaluate(IS_READABLE, label) == [True] for label in labels)
        menu = page.get_by_label("Gained or lost")
        shown = menu.bounding_box()["width"]
        assert shown == menu.evaluate("it => (it.style.maxWidth = 'none', it.getBoundingClientRect().width)")


def test_names_stay_in_view_when_a_wide_table_scrolls(tmp_path, visit):
    def scrolled_to_the_end(page, part):
        frames = page.locator(f"{part}.scroll, {part} .scroll").all()
        assert frames and all(it.evaluate("it => (it.scrollLeft = 1e6, it.scrollLeft > 0)") for it in frames)
        return page.locator(part)

    page = visit(write_sweep_report(saved_sweep(tmp_path, {f"model_{i}": np.arange(30) >= i for i in range(8)})))
    page.set_viewport_size({"width": 400, "height": 800})
    page.get_by_text("Pair by pair").click()
    for part, word in (("#overview", "model_3"), ("#ranking", "model_3"), ("#table", "clip000002")):
        assert set(scrolled_to_the_end(page, part).evaluate(IS_READABLE, word)) == {True}, part

    page = visit(write_report(saved(tmp_path / "one", np.ones((1, 20)))))
    page.get_by_text("Every metric").click()
    assert scrolled_to_the_end(page, "#provenance").evaluate(IS_READABLE, "joint_vel_error") == [True]
    page.set_viewport_size({"width": 1000, "height": 800})
    page.get_by_label("All columns").check()
    assert scrolled_to_the_end(page, "#table").evaluate(IS_READABLE, "clip000000") == [True] * 20
    page.wait_for_function(f"() => ({IS_READABLE})(document.querySelector('#table thead'), 'Repeat')[0]")


def files_reached(visit, file):
    """The page, and every file that it or a page that it links to refers to. Each must exist."""
    assert file.is_file()
    if file.suffix != ".html":
        return {file}
    urls = visit(file).locator("a[href], img, video").evaluate_all("all => all.map(it => it.href || it.src)")
    return {file}.union(*(files_reached(visit, Path(unquote(urlparse(url).path))) for url in set(urls)))


def test_a_comparison_keeps_its_links_when_copied_alone_or_moved_with_its_runs(tmp_path, visit):
    tree = tmp_path / "tree"
    runs = [saved(tree / "a", [1, 1, 1, 0]), saved(tree / "b", [1, 0, 0, 0])]
    for run in runs:
        add_picture(run, run.name)
        add_video(run, "clip000003")
    write_report(runs[0])  # The other has no page of its own.
    before = {file: file.stat().st_mtime_ns for run in runs for file in run.rglob("*")}
    compare(runs, out=tree / "out")
    assert before == {file: file.stat().st_mtime_ns for run in runs for file in run.rglob("*")}

    alone = shutil.copytree(tree / "out", tmp_path / "elsewhere/alone")
    for folder in (alone, tree.rename(tmp_path / "moved") / "out"):
        reached = files_reached(visit, folder / "report.html")
        assert sorted(file.suffix for file in reached) == [".html"] * 3 + [".mp4"] * 2 + [".png"] * 2
        for index, rate in enumerate(("75.0%", "25.0%")):
            page = visit(folder / "report.html")
            page.locator("a.score").nth(index).click()
            assert page.inner_text(".headline") == rate


def test_comparing_again_removes_the_earlier_copies_and_nothing_else(tmp_path, visit):
    runs, out = [saved(tmp_path / name, [1, name == "a"]) for name in "abc"], tmp_path / "out"
    for run in runs:
        add_picture(run, run.name)
    compare(runs, out=out)
    notes = [page.with_name("notes.txt") for page in out.glob("*/*/report.html")]
    for note in notes:
        note.write_text("mine")
    compare(runs[:2], out=out)
    kept = {file for file in out.rglob("*") if file.is_file() and file.suffix not in (".json", ".lock")}
    assert len(notes) == 3 and kept == files_reached(visit, out / "report.html") | set(notes)


def test_a_users_page_is_neither_copied_nor_replaced_by_a_comparison(tmp_path, visit):
    runs, taken = [saved(tmp_path / name, [1]) for name in "ab"], tmp_path / "taken"
    taken.mkdir()
    for folder in (runs[0], taken):
        (folder / "report.html").write_text("mine")
    with pytest.raises(pe.InputError, match="not a file that protomotions-eval wrote"):
        compare(runs, out=taken)
    assert [file.name for file in taken.iterdir()] == ["report.html"]
    compare(runs, out=tmp_path / "out")
    page = visit(tmp_path / "out/report.html")
    page.locator("a.score").first.click()
    assert page.inner_text(".headline") == "100.0%" and (runs[0] / "report.html").read_text() == "mine"


def test_a_sweep_links_its_own_runs_and_renews_pages_of_an_earlier_release(tmp_path, visit):
    sweep = saved_sweep(tmp_path, {"a": [1, 0]}, modes=["nominal"], seeds=[0])
    run_page = write_report(sweep / "a/nominal/seed_0")
    lines = run_page.read_text().splitlines()
    run_page.write_text("\n".join(it for it in lines if "generator" not in it).replace("Success rate", "Outdated"))
    assert files_reached(visit, write_sweep_report(sweep)) == {sweep / "report.html", run_page}
    assert "Outdated" not in run_page.read_text()
    written = run_page.stat().st_mtime_ns
    write_sweep_report(sweep)
    assert run_page.stat().st_mtime_ns == written


def test_a_comparison_says_whose_pictures_it_shows_and_prefers_a_policy_that_saw(tmp_path, visit):
    runs = {"lucky": ([1, 1], True), "seeing": ([1, 0], False), "unlucky": ([0, 0], True)}
    for label, (success, blind) in runs.items():
        add_picture(saved(tmp_path / label, success, task={"name": "touch", "blind": blind}), f"Taken in {label}")
    compare([tmp_path / label for label in runs], out=tmp_path)
    page = visit(tmp_path / "report.html")
    assert page.locator("figcaption").all_inner_texts() == ["Taken in seeing"]
    assert page.inner_text(".whose").split() == ["seeing", "seed", "0"]
    assert page.locator("#overview .label").all_inner_texts() == ["lucky blind", "seeing", "unlucky blind"]

    compare([tmp_path / "unlucky", tmp_path / "lucky"], out=tmp_path)
    assert visit(tmp_path / "report.html").inner_text(".whose").split()[:2] == ["lucky", "blind"]
    assert "given black images" in page.inner_text(".whose")


def test_the_worst_factor_is_named_and_put_first(tmp_path, visit):
    # Few episodes are dim, so the larger loss is the less certain one. Mass has two effects, and both are smaller.
    rng = np.random.default_rng(0)
    drawn = {"mass": rng.choice([0.5, 1, 1.5], 4000), "light": np.where(np.arange(4000) % 50, "plain", "dim")}
    heavy = (drawn["mass"] == 1.5) & (rng.random(4000) < 0.4)
    both = saved(tmp_path / "both", ~heavy & (drawn["light"] != "dim"), conditions=drawn)
    page = visit(write_report(both))
    assert [it.split()[0] for it in page.locator(".factor.found h3").all_inner_texts()] == ["light", "mass"]
    words = page.inner_text(".worst").split()
    assert float(words.pop(7)) == pytest.approx(100 * (1 - 0.4 / 3), abs=5)
    assert " ".join(words) == "The worst factor is light: success is points lower at dim than at plain."

    compare([both, saved(tmp_path / "one", ~heavy, conditions=drawn)], out=tmp_path / "out")
    page = visit(tmp_path / "out/report.html")
    assert [it.split()[0] for it in page.locator(".factor h3").all_inner_texts()] == ["light", "mass"]
    named = [line.split()[0:6:5] for line in page.locator(".worst li").all_inner_texts()]
    assert named == [["one", "mass:"], ["both", "light:"]]
    assert "No factor has" in visit(write_report(saved(both, np.ones(4000), conditions=drawn))).inner_text(".worst")


def test_one_clip_gets_its_episodes_interval_both_rules_and_two_repeats_on_video(tmp_path, visit, monkeypatch):
    monkeypatch.setattr("protomotions_eval.workflows.videos.VideoComposer.steps_shown", lambda *_: np.arange(1, 3))
    pe.score(mlp_policy(), [swaying(0, 20, rise=3.5)], out=tmp_path, sim="mujoco", videos=2)
    page = visit(tmp_path / "report.html")
    assert f"on this clip {exact_interval(0, 32)}" in page.inner_text("#headline")
    assert page.locator("#rules td.name").all_inner_texts() == ["tracking", "protomotions-g1"]
    assert "other clips" not in page.inner_text("main") and "fragile" not in page.inner_text("main").lower()
    assert column(page, "Video")[:3] == ["play", "play", "replay"]
    for repeat, caption in zip(column(page, "Repeat")[:2], page.locator("figcaption").all_inner_texts(), strict=True):
        assert f"sway00, repeat {repeat}. Failed" in caption


def test_a_result_leads_with_these_clips_and_shows_and_filters_the_fragile_ones(tmp_path, visit):
    passes = np.array([4, 0, 3, 4, 1, 4, 4, 0, 4, 4, 2, 4])
    result = made_up(np.arange(4) < passes[:, None], **NUDGED)
    page, summary = visit(write_report(tmp_path, result)), result.summary()
    these, others = (
        "{:.1f} to {:.1f}%".format(*100 * np.array(summary[f"{it}_interval_95"])) for it in ("success", "other_clips")
    )
    assert f"on these clips {these}\n\nOn other clips like these {others}" in page.inner_text("#headline")
    assert these != others and page.locator("#rules tbody tr").first.locator(".muted").all_inner_texts() == [
        these,
        others,
    ]
    listed = [" ".join(row.split()) for row in page.locator("#fragile tbody tr").all_inner_texts()]
    assert listed == ["clip000004 1 of 4", "clip000010 2 of 4", "clip000002 3 of 4"]
    for option, clips in {"Fragile clips": [2, 4, 10], "Clips that always fail": [1, 7]}.items():
        page.get_by_label("All clips").select_option(option)
        assert sorted(column(page, "Clip")) == [f"clip{clip:06}" for clip in clips for _ in range(4)]
    page.get_by_label("All clips").select_option("Clips that always succeed")
    assert page.inner_text("#shown") == "1 to 25 of 28"

    page = visit(write_report(saved(tmp_path / "one", [np.arange(32) < 12], **NUDGED)))
    assert "This clip is fragile. It succeeds in 12 of its 32 repeats" in page.inner_text("#fragile")
    # Without a nudge, the repeats are copies of one episode, and claim no more than it does.
    page = visit(write_report(saved(tmp_path / "copies", np.ones((1, 32)))))
    assert f"95% interval {exact_interval(1, 1)}" in page.inner_text("#headline")


def test_an_earlier_releases_repeats_get_the_interval_of_a_comparison(tmp_path, visit):
    run = shutil.copytree(RELEASED.parents[1] / "0.2.0/execution", tmp_path / "run")
    (entry,) = compare(run).summary["modes"]["execution"]["ranking"]
    assert entry["success_interval_95"] != pytest.approx(pe.load_result(run).summary["success_interval_95"], abs=0.01)
    expected = "on these clips {:.1f} to {:.1f}%".format(*100 * np.array(entry["success_interval_95"]))
    assert expected in visit(write_report(run)).inner_text("#headline")


def test_a_comparison_leads_with_the_verdict_on_these_clips(tmp_path, visit):
    def compared(name, *successes):
        runs = [saved(tmp_path / name / label, it, **NUDGED) for label, it in zip("ab", successes, strict=True)]
        compare(runs, out=tmp_path / name, margin=0)
        return visit(tmp_path / name / "report.html")

    page = compared("one", np.ones((1, 200)), np.zeros((1, 200)))
    assert "a is clearly best on this clip" in page.inner_text("#overview")
    assert exact_interval(200, 200) in page.inner_text("#overview")
    assert page.locator("#ranking .pill").all_inner_texts() == ["best", "worse"]
    assert "The gate failed" in page.inner_text("#gate") and "other clips" not in page.inner_text("main")

    # Losing two clips in all repeats is certain on these clips, and says little about others.
    passes = np.array([[32] * 11 + [16], [0, 8] + [32] * 9 + [16]])
    page = compared("many", *np.arange(32) < passes[..., None])
    assert page.locator("#ranking .pill").all_inner_texts() == ["best", "worse", "unclear"]
    assert " ".join(page.inner_text("#ranking thead").split()).count("On these clips On other clips like these") == 1
    further = [it.split()[:3] for it in page.locator("#overview .further").all_inner_texts()]
    assert further == [["1", "fragile", "clip"], ["2", "fragile", "clips"]]
    assert page.inner_text("#overview").count("On other clips like these") == 2
    page.get_by_label("Fragile or not").select_option("Fragile for b")
    assert column(page, "Clip") == ["clip000001", "clip000011"]
