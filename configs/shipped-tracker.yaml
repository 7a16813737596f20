# The run behind the tracker that the demo starts from. benchmarks/train_tracker.py supplies its clips.
# That tracker observes body_pos_error_b where the default contract has aligned_body_pos_error_b.
num_envs: 8192
eval_every: 100
save_every: 100
evaluator:
  criteria: [fall]
  reweighting:
    success_discount: 0.995
    epochs: 100
    time_bins: true
