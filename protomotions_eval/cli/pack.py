"""Pack clips into one library file, which opens at once."""

import argparse

from motion_lib.errors import counted, printable
from protomotions_eval.cli.settings import add_clip_arguments, clip_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_clip_arguments(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="the file to write, such as clips.motionlib")
    parser.add_argument(
        "--split", type=_shares, metavar="NAME=SHARE,...", help="write a file for each part, as in train=0.8,test=0.2"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="seed of the split (default: 0)")


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.model.motions import pack

    written = pack(
        arguments.paths, arguments.out, split=arguments.split, seed=arguments.seed, **clip_settings(arguments)
    )
    for file, library in written.items():
        minutes, defective = library.steps.sum() / library.fps / 60, sum(bool(clip.defects) for clip in library.clips)
        size = counted(len(library), "clip")
        print(f"{printable(str(file))}: {size}, {minutes:,.1f} min at {library.fps:g} Hz, {defective:,} with defects")


def _shares(text: str) -> dict[str, float]:
    parts = [part.partition("=") for part in text.split(",")]
    try:
        shares = {name.strip(): float(share) for name, _, share in parts}
    except ValueError:
        shares = {}
    if len(shares) != len(parts):
        raise argparse.ArgumentTypeError("expected distinct names with shares, as in train=0.8,test=0.2")
    return shares
