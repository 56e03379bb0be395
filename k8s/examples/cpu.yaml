# Four workers, on a shared disk. cpu.objects.yaml is what `distrec submit --dry-run` makes of it.
output: /data/runs/ratings
task: rating
data:
  interactions: {path: /data/ratings.csv, user: userId, item: movieId, label: rating, time: timestamp}
model: {name: fusion}
cluster:
  workers: 4
  kubernetes:
    image: distrec:cpu
    volume: {claim: distrec-data}
