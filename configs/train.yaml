# protomotions-eval train configs/train.yaml --motions CLIPS --out runs/first
# These are the defaults of the keys that most runs change. docs/training.md lists the rest.
# `network` and `evaluator.criteria` are left out, so that a resumed run keeps its own.
epochs: 2000
eval_every: 200
evaluator:
  reweighting:
    time_bins: false
    exclude: []
