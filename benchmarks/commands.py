"""Times each command in a new process, as users run it, or its Python entry point in one that has run it before."""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import libraries

import protomotions_eval as pe
from protomotions_eval.model.motions import save_library
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER

COMMAND = [sys.executable, "-m", "protomotions_eval"]
POLICY, TRACKER, CLIPS, CLIP, LARGE = "policy.onnx", "tracker.safetensors", "clips", "clip.csv", "large.motionlib"
URL = "SERVED"


class Case(NamedTuple):
    words: str
    call: Callable[[], object] | None = None
    extra: str | None = None
    """A package without which the case is left out."""


def small(fps: float) -> dict[str, Case]:
    """Returns the cases on a few clips. Later cases read what earlier ones wrote."""
    one, every = f"--motions {CLIP} --fps {fps}", f"{CLIPS} --fps {fps}"
    return {
        "--help": Case("--help"),
        "score --help": Case("score --help"),
        "inspect": Case(f"inspect {every}", lambda: pe.inspect_motions(CLIPS, fps=fps)),
        "pack": Case(f"pack {every} --out all.motionlib", lambda: pe.pack(CLIPS, "all.motionlib", fps=fps)),
        "export": Case(f"export {TRACKER} --out run/1.onnx", lambda: pe.export_policy(TRACKER, "run/1.onnx")),
        "score, one step": Case(
            f"score {POLICY} --motions {every} --max-steps 1 --out step",
            lambda: pe.score(POLICY, CLIPS, fps=fps, max_steps=1, out="step"),
        ),
        "score, one clip": Case(f"score {POLICY} {one} --out one", lambda: pe.score(POLICY, CLIP, fps=fps, out="one")),
        "score, all clips": Case(
            f"score {POLICY} --motions {every} --out all", lambda: pe.score(POLICY, CLIPS, fps=fps, out="all")
        ),
        "score, served": Case(
            f"score {URL} {one} --out served", lambda: pe.score(os.environ[URL], CLIP, fps=fps, out="served"), "fastapi"
        ),
        "sweep": Case(
            f"sweep {POLICY} {TRACKER} {one} --out sweep",
            lambda: pe.run_sweep([POLICY, TRACKER], CLIP, fps=fps, out="sweep"),
        ),
        "compare": Case("compare sweep --out compared", lambda: pe.compare("sweep", out="compared")),
        "watch": Case(f"watch run --once {one}", lambda: pe.watch("run", CLIP, fps=fps, once=True)),
        "sim2sim": Case(f"sim2sim {POLICY} {one} --out sims", lambda: pe.sim_to_sim(POLICY, CLIP, fps=fps, out="sims")),
        "replay": Case("replay one clip", lambda: pe.replay("one", "clip")),
        "task": Case(
            "task touch --policy expert --episodes 16 --out task",
            lambda: pe.score_task("touch", "expert", episodes=16, out="task"),
        ),
        "record": Case(
            "record task touch --episodes 16 --image-size 96 --out data",
            lambda: pe.record_task("touch", "expert", episodes=16, image_size=96, out="data"),
            "lerobot",
        ),
        "bench": Case("bench --num-envs 64", lambda: pe.bench(num_envs=64)),
        "train": Case(f"train train.yaml {one} --set epochs=1 --out trained"),
        "demo": Case("demo --out demo"),
    }


def large() -> dict[str, Case]:
    """Returns the cases on a large library. They play one step of each clip, to time everything but the physics."""
    brief = f"--motions {LARGE} --max-steps 1"
    return {
        "inspect": Case(f"inspect {LARGE}"),
        "pack": Case(f"pack {LARGE} --split train=0.9,test=0.1 --out parts.motionlib"),
        "export": Case(f"export {TRACKER} --out run/1.onnx"),
        "score": Case(f"score {POLICY} {brief} --out all"),
        "sweep": Case(f"sweep {POLICY} {TRACKER} {brief} --out sweep"),
        "compare": Case("compare sweep --out compared"),
        "watch": Case(f"watch run --once {brief}"),
        "replay": Case("replay all window000000"),
        "train": Case(f"train train.yaml --motions {LARGE} --set epochs=1 --set evaluator.max_steps=1 --out trained"),
    }


@contextlib.contextmanager
def working_directory(inputs: dict[str, Path]) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, path in inputs.items():
            Path(name).symlink_to(path)
        yield


@contextlib.contextmanager
def serving() -> Iterator[None]:
    with subprocess.Popen([*COMMAND, "serve", POLICY, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        os.environ[URL] = server.stdout.readline().split()[-1]
        try:
            yield
        finally:
            server.terminate()


def seconds_of(case: Case, start: str) -> float:
    with serving() if URL in case.words else contextlib.nullcontext(), tempfile.TemporaryDirectory() as empty:
        words = [os.environ[URL] if word == URL else word for word in case.words.split()]
        caches = dict.fromkeys(["WARP_CACHE_PATH", "CUDA_CACHE_PATH"], empty) if start == "cold" else {}
        started = time.perf_counter()
        if start == "python":
            case.call()
        else:
            subprocess.run([*COMMAND, *words], env=os.environ | caches, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", type=Path, help="an ONNX file")
    parser.add_argument("clips", type=Path, help="a folder of CSV clips; the first by name is the one clip")
    parser.add_argument("--fps", type=float, required=True)
    parser.add_argument("--only", nargs="+", default=[""], metavar="START", help="the rows that start with these words")
    parser.add_argument("--start", choices=["warm", "cold", "python"], default="warm", help="cold: no compiled kernels")
    parser.add_argument("--large", type=int, metavar="N", help="use a library of N clips of BONES-SEED's mean length")
    arguments = parser.parse_args()

    cases = {
        name: case
        for name, case in (large() if arguments.large else small(arguments.fps)).items()
        if name.startswith(tuple(arguments.only))
        and (case.call or arguments.start != "python")
        and (case.extra is None or find_spec(case.extra))
    }
    clips, config = arguments.clips.absolute(), Path(__file__).absolute().parents[1] / "configs/train.yaml"
    inputs = {POLICY: arguments.policy.absolute(), TRACKER: SHIPPED_TRACKER, CLIPS: clips, "train.yaml": config}
    for is_warm_up in [True, False] if arguments.start == "python" else [False]:
        with working_directory(inputs):
            shutil.copy(min(clips.iterdir()), CLIP)
            if arguments.large:
                real = pe.load_motions(clips, fps=arguments.fps)
                steps = libraries.lengths(arguments.large, real.fps, libraries.BONES_MEAN)
                save_library(libraries.library_of(real, steps), pe.g1().joint_names, Path(LARGE))
            for name, case in cases.items():
                seconds = seconds_of(case, arguments.start)
                if not is_warm_up:
                    print(f"| {name} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
