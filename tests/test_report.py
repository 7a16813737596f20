"""The pages, driven in headless Chromium."""

import os
import shutil
from urllib.parse import unquote

import numpy as np
import pytest

import protomotions_eval as pe
from protomotions_eval.rendering.video import write_image, write_video
from protomotions_eval.results.compare import compare
from protomotions_eval.results.media import MediaItem, add_media, media_path
from protomotions_eval.results.report import result as result_page
from protomotions_eval.results.report import write_report, write_sweep_report
from tests.helpers import mixed_clips, mlp_policy
from tests.result_writers import RELEASED, made_up, saved, saved_sweep

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = ["</script><script>document.title='run'</script>", "<img src=x onerror=alert(1)>", "<!--<script>", "=1+1"]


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


def test_the_page_shows_what_was_scored(tmp_path, visit):
    result = pe.score(mlp_policy(), mixed_clips(), out=tmp_path, sim="mujoco", criteria="protomotions-g1,phc")
    summary, columns = result.summary(), result.episodes.columns()
    page = visit(write_report(tmp_path, result))
    assert page.inner_text(".headline") == "60.0%"
    assert "31.3 to 83.2%" in page.inner_text("#headline")
    for row, (name, rule) in zip(page.locator("#rules tbody tr").all(), summary["rules"].items(), strict=True):
        assert row.inner_text().split()[:2] == [name, f"{rule['success_rate']:.1%}"]
    assert page.inner_text(".bodies table").split() == ["torso_link", "4"]
    assert summary["provenance"]["checkpoint_sha256"] in page.inner_text("#provenance")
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
        order = np.lexsort((columns["progress"], columns["success"], sign * errors))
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
