"""Where the GPU's time goes in a control step, by kernel."""

import argparse
from collections import Counter

import torch

import protomotions_eval as pe
from protomotions_eval.sim import warp, warp_step
from protomotions_eval.workflows.bench import cut_windows

STEPS = 8
# A kernel belongs to the first part that has a piece of its name. The rest is MuJoCo Warp's.
PARTS = {
    "Engine: constraint solver": ["_solve_megakernel"],
    "Engine: collisions and constraint rows": ["phase", "_efc_", "_limit_", "_friction_", "_constraint_"],
    "Ours: ordering the rows": ["_make_keys", "_rank", "_move_jacobian"],
    "Ours: the policy and other torch work": ["gemm", "at::native", "cublas", "cutlass"],
    "Ours: observations, metrics, verdicts and resets": [
        *("pose_reference", "look_up", "_observe", "_extend", "_measure", "score_step", "assign_jobs", "_sample"),
        *("push", "_apply_starts", "vary_start", "_set_targets", "_check_done", "_quarantine", "report_faults"),
    ],
}
REST = "Engine: kinematics, dynamics and integration"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy")
    parser.add_argument("motions", nargs="+")
    parser.add_argument("--fps", type=float)
    parser.add_argument("--num-envs", type=int, default=8192)
    arguments = parser.parse_args()

    # Kernels that overlap slow each other, so here they run one after another.
    warp._TWO_LANES_FROM, warp_step._side_stream = arguments.num_envs + 1, lambda device: None
    windows = cut_windows(pe.load_motions(arguments.motions, fps=arguments.fps), arguments.num_envs, 100, seed=0)
    microseconds: Counter[str] = Counter()

    def profile_once(progress: pe.Progress) -> None:
        if microseconds or progress.scored_steps < 32 * arguments.num_envs:
            return
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(STEPS):
                progress.rollout.step()
            torch.cuda.synchronize()
        for kernel in profile.key_averages():
            part = next((part for part, pieces in PARTS.items() if any(it in kernel.key for it in pieces)), REST)
            microseconds[part] += kernel.device_time_total / STEPS

    config = pe.ScoreConfig(device="cuda", num_envs=arguments.num_envs, max_steps=64, stop_at_failure=False)
    pe.Scorer(pe.MotionLib(windows, 50.0), config, on_progress=profile_once).score(pe.load_policy(arguments.policy))
    print("| Part | ms a step | Share |\n|---|---|---|")
    for part, time in microseconds.most_common():
        print(f"| {part} | {time / 1000:.2f} | {time / microseconds.total():.0%} |")


if __name__ == "__main__":
    main()
