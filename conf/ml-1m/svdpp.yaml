output: runs/ml-1m-svdpp
task: rating
data:
  dataset: ml-1m
  split: {method: random, validation: 0.02, test: 0.1}
model: {name: svdpp}
