# Li et al.: genre MF against user and item CF, by the number of neighbours.
output: runs/papers/genre
task: rating
data:
  dataset: ml-1m
  split: {method: random, validation: 0.05, test: 0.2}
tune: {trials: 20}
compare:
  models: [genre_mf, user_knn, item_knn]
  grid:
    model.neighbours: [10, 20, 30, 40, 50]
  tune: true
  seeds: 3
