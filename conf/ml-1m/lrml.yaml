# Each user's last film is held out, and ranked against the whole catalogue.
output: runs/ml-1m-lrml
task: ranking
data:
  dataset: ml-1m
  split: {method: last}
model: {name: lrml}
