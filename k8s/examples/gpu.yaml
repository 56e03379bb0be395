# Spark, and then up to eight GPUs, on S3. gpu.objects.yaml is what `distrec submit --dry-run` makes of it.
output: s3://bucket/runs/clicks
task: click
data:
  interactions: {path: s3://bucket/clicks, label: clicked, categorical: [site, ad], numeric: [price]}
model: {name: dlrm}
cluster:
  workers: 8
  min_workers: 4
  gpus: 1
  kubernetes:
    image: distrec:gpu
    secrets: [s3-credentials]
    env: {AWS_REGION: eu-west-1}
    autoscale: true
    groups:
      - {name: gpu, replicas: 2, min_replicas: 1, gpus: 4, cpus: 32, memory: 128GiB, node_selector: {pool: gpu}}
    spark: {image: "distrec:spark", executors: 8}
