# Xiong et al. 2019 used subsets of MovieLens that they do not describe. This set is the nearest in size.
output: runs/papers/tcup
task: rating
data:
  dataset: ml-latest-small
  split: {method: random, validation: 0.05, test: 0.2}
eval: {k: [10, 1, 5, 20, 50, 100]}
tune: {trials: 12}
compare:
  models:
    - tcup
    - {label: tcup without biases, name: tcup, centre: mean, iterations: 200}
    - user_knn
    - item_knn
    - als
    - ials
    - svdpp
    - hosvd
    - precon
    - lrml
    - popular
    - ease
  grid:
    task: [rating, ranking]
  tune: true
  seeds: 3
