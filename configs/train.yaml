# protomotions-eval train configs/train.yaml --motions CLIPS --out runs/first
# These are the defaults of the keys that most runs change. docs/training.md lists the rest.
epochs: 2000
eval_every: 200
network:
  kind: mlp
evaluator:
  criteria: [protomotions-g1]
  reweighting:
    time_bins: false
    exclude: []
