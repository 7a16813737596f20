"""Export a checkpoint of ours to ONNX, with its contract in the metadata."""

import argparse

from motion_lib.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a .safetensors file that `train` wrote")
    parser.add_argument("--out", required=True, metavar="FILE", help="the file to write, such as policy.onnx")


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.policies.export import export_policy

    export_policy(arguments.checkpoint, arguments.out)
    print(f"Wrote {printable(arguments.out)}")
