# The publisher's u1 fold: trained on u1.base, tested on u1.test.
output: runs/ml-100k-fusion
task: rating
data:
  dataset: ml-100k
  split: {method: given}
model: {name: fusion}
