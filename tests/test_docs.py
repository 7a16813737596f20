"""The docs' snippets run, their links resolve, and the API reference is current.

Each page's Python blocks and `protomotions-eval` commands run in order, in a folder of tiny inputs. To run the snippets
of another release on this code, set PROTOMOTIONS_EVAL_DOCS to a checkout of that release.
"""

import logging
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest
from markdown_it import MarkdownIt

import protomotions_eval as pe
from protomotions_eval import cli

ROOT = Path(__file__).parents[1]


def pages_of(checkout):
    return [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]


# A snippet that matches one of these patterns is parsed and not run. Every other snippet must run.
NOT_RUN = {
    r"eval demo ": "trains for minutes; .ci/run runs it",
    r"\$D/": "needs the real data",
    r"--sim isaaclab|--sims \S*isaaclab|isaac_scene=": "needs Isaac Lab",
    r"from mjlab": "needs mjlab",
    r"eval record |runs/act|--root train/checkpoints": "needs LeRobot",
    r"--motions data/navigate": "needs a dataset that LeRobot wrote",
    r"sweep \.\.\. --(ray|workers)": "needs a Ray cluster",
    r"--set ranks=4|^torchrun |^srun ": "needs four GPUs or a SLURM cluster",
}
# What a placeholder in a command stands for.
PLACEHOLDERS = {"...": ["a.onnx", "--motions", "clips/", "--out", "sweep"], "N": ["64"]}
# These flags are added to commands that would otherwise run for long, or until they are stopped.
SHORTENED = {
    r"eval train ": "--set epochs=1 --set num_envs=4 --set ppo.horizon=4",
    r"eval watch ": "--once",
    r"eval task .*http": "--episodes 2 --image-size 16 --set max_steps=4 --set media=false",
}
ADDRESS = re.compile(r"\w+://[^\s'\"]+|\b\d+(?:\.\d+){3}(?::\d+)?")
DOCUMENTED_SERVER = re.compile(r"http://127\.0\.0\.1:\d+")


class Snippet(NamedTuple):
    place: str
    text: str
    arguments: list[str] | None
    """A command's arguments, or None for a Python block."""

    @property
    def is_listed(self):
        return any(re.search(pattern, self.text) for pattern in NOT_RUN)


def snippets(page):
    for block in MarkdownIt().parse(page.read_text()):
        if block.type != "fence":
            continue
        place = f"{page.name}:{block.map[0] + 1}"
        if block.info in ("python", "py"):
            yield Snippet(place, block.content, None)
            continue
        for command in re.split(r"\n|&&", re.sub(r"\\\n\s*", "", block.content)):
            if found := re.search(r"(?:^|[\s/])(?:protomotions-eval|-m protomotions_eval) (.*)", command):
                words = shlex.split(found[1], comments=True)
                arguments = [part for word in words for part in PLACEHOLDERS.get(word, [word])]
                yield Snippet(place, command.strip(), arguments)


def parse(snippet):
    if snippet.arguments is not None:
        cli._parse(snippet.arguments)
        return
    compile(snippet.text, snippet.place, "exec")
    assert set(re.findall(r"\bpe\.(\w+)", snippet.text)) <= set(pe.__all__)


class Reader:
    """Runs one page's snippets in the working directory. Servers that it starts replace those that the page names."""

    def __init__(self, servers):
        from tests.support.doc_inputs import Variables

        self.servers, self.served_url, self.variables = servers, None, Variables()

    def run(self, snippet):
        # Only the arguments count for a command, since its comment may quote an address.
        code = snippet.text if snippet.arguments is None else DOCUMENTED_SERVER.sub("", " ".join(snippet.arguments))
        assert not ADDRESS.search(code), "a snippet that names an address must be listed in NOT_RUN"
        if re.search(r"eval sweep |run_sweep\(", snippet.text):  # Each example of a sweep is a new one.
            shutil.rmtree("sweep", ignore_errors=True)
        if snippet.arguments is None:
            self.variables.given.clear()
            exec(compile(snippet.text, snippet.place, "exec"), self.variables)
        elif snippet.arguments[0] == "serve":
            self.serve(snippet.arguments)
        else:
            added = [it for key, flags in SHORTENED.items() if re.search(key, snippet.text) for it in flags.split()]
            command = snippet.arguments[0]
            arguments = [DOCUMENTED_SERVER.sub(lambda _: self.url_for(command), it) for it in snippet.arguments]
            assert cli.main(arguments + added) == 0

    def serve(self, arguments):
        command = [sys.executable, "-m", "protomotions_eval", *arguments, "--port", "0"]
        server = self.servers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.servers.callback(server.terminate)
        self.served_url = DOCUMENTED_SERVER.search(server.stdout.readline())[0]

    def url_for(self, command):
        from tests.support.remote_helpers import arena_server

        if command != "task":
            assert self.served_url, "the page has started no server"
            return self.served_url

        def stand_still(image, state, seed):
            return {"action_chunk": [[0, 0, 0.76, *state[:35].tolist(), 0, 0]] * 4}

        return self.servers.enter_context(arena_server(stand_still))[0]


def failures(page):
    """Returns the traceback of each snippet of the page that fails, by its place."""
    found = {}
    with ExitStack() as servers:
        reader = Reader(servers)
        for snippet in snippets(page):
            try:
                parse(snippet) if snippet.is_listed else reader.run(snippet)
            except (Exception, SystemExit):
                found[f"{snippet.place}: {snippet.text.splitlines()[0]}"] = traceback.format_exc()
    return found


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    from tests.support.doc_inputs import write_inputs

    folder = tmp_path_factory.mktemp("inputs")
    write_inputs(folder)
    return folder


@pytest.fixture
def working_directory(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    for name in ("PROTOMOTIONS_EVAL_WEBHOOK", "PROTOMOTIONS_EVAL_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in pages_of(Path(os.environ.get("PROTOMOTIONS_EVAL_DOCS", ROOT)).resolve()) if any(snippets(page))],
    ids=lambda page: page.name,
)
def test_a_pages_snippets_run(page, working_directory, caplog):
    from tests.support.doc_inputs import prepare

    prepare(page.name)
    if found := failures(page):
        pytest.fail("\n".join(f"{place}\n{error}" for place, error in found.items()), pytrace=False)
    # An evaluation inside a training loop logs its error and does not raise it.
    assert [it.getMessage() for it in caplog.records if it.exc_info or it.levelno >= logging.ERROR] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "code", "error"),
    [
        ("python", "pe.score('policy.onnx', 'clips/', no_such_key=1)", "no_such_key"),
        ("python", "print(undefined)", "NameError"),
        ("python", "from mjlab import tasks\npe.no_such_name()", "AssertionError"),
        ("sh", "protomotions-eval score missing.onnx --motions clips/ --out results", "AssertionError"),
        ("sh", "protomotions-eval demo --out runs/demo --no-such-flag", "--no-such-flag"),
        ("python", "print('http://127.0.0.1:8443')", "names an address"),
    ],
    ids=["key", "variable", "listed name", "file", "listed flag", "address"],
)
def test_a_wrong_snippet_fails(language, code, error, working_directory):
    page = Path("page.md")
    page.write_text(f"```{language}\n{code}\n```\n")
    [found] = failures(page).values()
    assert error in found


def test_every_listed_pattern_matches_a_snippet():
    texts = [snippet.text for page in pages_of(ROOT) for snippet in snippets(page)]
    assert [it for it in [*NOT_RUN, *SHORTENED] if not any(re.search(it, text) for text in texts)] == []


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    tokens = MarkdownIt().parse(page.read_text())
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    tokens = [child for token in MarkdownIt().parse(page.read_text()) for child in token.children or ()]
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in tokens)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if "://" not in link and (not target.exists() or (anchor and anchor not in anchors(target))):
            yield link


@pytest.mark.parametrize("page", pages_of(ROOT), ids=lambda page: page.name)
def test_links_and_paths_resolve(page):
    assert list(broken_links(page)) == []
    folders = "agents|benchmarks|configs|examples|motion_lib|protomotions_eval|tests"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/*.-]*[\w*]", page.read_text())
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[a](#a-title) [b](page.md#other) ![c](gone.png)\n")
    assert list(broken_links(page)) == ["page.md#other", "gone.png"]


def test_every_public_name_has_a_docstring():
    assert runpy.run_path(ROOT / "docs/make_api.py")["undocumented"]() == []


def test_the_api_reference_is_current():
    page = runpy.run_path(ROOT / "docs/make_api.py")["page"]()
    assert page == (ROOT / "docs/api.md").read_text(), "run python docs/make_api.py"
