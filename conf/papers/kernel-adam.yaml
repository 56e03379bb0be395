# Li et al.: genre MF under three optimizers. Averaging the weights would hide how they differ.
output: runs/papers/kernel-adam
task: rating
data:
  dataset: ml-1m
  split: {method: random, validation: 0.05, test: 0.2}
train: {averaging: 0}
tune:
  trials: 30
  space:
    train.table_lr: {log: [0.001, 100]}
    train.lr: {log: [0.0002, 1]}
    train.l2: {log: [0.001, 0.3]}
compare:
  models:
    - {label: kernel Adam, name: genre_mf, train: {optimizer: kernel_adam, table_optimizer: kernel_adam, table_lr: 0.01}}
    - {label: Adam, name: genre_mf, train: {optimizer: adam, table_optimizer: adam, table_lr: 0.01}}
    - {label: SGD, name: genre_mf, train: {optimizer: sgd, table_optimizer: sgd, table_lr: 10, lr: 0.1}}
  tune: true
  seeds: 3
