"""Two real gloo ranks. Fabric starts this script again for the second; test_processes.py reads what each writes."""

import json
import sys
from pathlib import Path

from lightning.fabric import Fabric

import protomotions_eval as pe
from tests.support.helpers import make_evaluator, mixed_clips, rows
from tests.support.training import everything, small


def evaluate(fabric, clips, failing_rank=None):
    evaluator = pe.MimicEvaluator(make_evaluator("mujoco", clips, 2).agent, fabric, pe.EvaluatorConfig(repeats=1))
    played = set()

    def watch(now):
        played.add(now.episodes)
        if fabric.global_rank == failing_rank:
            raise ValueError("broken metric")

    evaluator.on_progress = watch
    try:
        found = list(rows(evaluator.evaluate()).values())
    except (ValueError, RuntimeError) as error:
        found = str(error)
    return {"rows": found, "played": sum(played), "weights": evaluator.motion_manager.weights.tolist()}


if __name__ == "__main__":
    from agents.trainer import Trainer

    out, fabric = Path(sys.argv[1]), Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    report = {
        "raising": evaluate(fabric, mixed_clips(5), failing_rank=1),
        "uneven": evaluate(fabric, mixed_clips(5)),
        "empty": evaluate(fabric, mixed_clips(1)),
    }
    for name, stops in {"unbroken": [4], "resumed": [2, 4]}.items():
        (out / name).mkdir(exist_ok=True)
        for epochs in stops:
            # The learning rate is so high that updates are undone.
            config = small(kind="recurrent", epochs=epochs, eval_every=2, **{"ppo.learning_rate": 1.0})
            trainer = Trainer(config, fabric, out / name, pe.MotionLib(mixed_clips(5), 50.0))
            trainer.fit()
            fabric.barrier()
        state = {key: repr(value) for key, value in everything(trainer).items()}
        report[name] = state | {"sampling": repr(trainer.evaluator.motion_manager.weights.tolist())}
    (out / f"{fabric.global_rank}.json").write_text(json.dumps(report))
    fabric.barrier()
