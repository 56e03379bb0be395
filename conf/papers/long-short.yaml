# Bian and Li give no experiment. This one ranks each user's last item against the whole catalogue.
output: runs/papers/long-short
task: ranking
data:
  dataset: ml-1m
  split: {method: last}
tune: {trials: 15}
compare:
  models:
    - long_short
    - {label: without blocks, name: long_short, blocks: 0}
    - {label: without the long term, name: long_short, omega: 0}
    - sasrec
    - popular
  tune: true
  seeds: 3
