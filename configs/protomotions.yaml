# protomotions-eval score POLICY --motions CLIPS --out DIR --config configs/protomotions.yaml
# ProtoMotions' own protocol, for comparing with its published figures.
criteria: [protomotions-g1, protomotions]
repeats: 1
max_steps: 600
stop_at_failure: false
start_lift: 0.05
