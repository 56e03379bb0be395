# He et al. 2017: each user's last item against 99 sampled ones. "Factors" is the width of the last layer.
output: runs/papers/ncf
task: ranking
data:
  dataset: ml-1m
  split: {method: last}
eval: {candidates: 99}
train: {negatives: 4}
tune:
  trials: 20
  space:
    train.table_lr: {log: [0.02, 0.5]}
    train.l2: {log: [0.003, 0.1]}
    train.lr: {log: [0.0002, 0.01]}
compare:
  models:
    - {label: mf 8, name: mf, dim: 8}
    - {label: gmf 8, name: gmf, dim: 8}
    - {label: mlp 8, name: mlp, dim: 16, layers: [16, 8]}
    - {label: neumf 8, name: neumf, gmf_dim: 8, mlp_dim: 16, layers: [16, 8]}
    - {label: pre-trained 8, name: neumf, gmf_dim: 8, mlp_dim: 16, layers: [16, 8], pretrain: true}
    - {label: mf 16, name: mf, dim: 16}
    - {label: gmf 16, name: gmf, dim: 16}
    - {label: mlp 16, name: mlp, dim: 32, layers: [32, 16]}
    - {label: neumf 16, name: neumf, gmf_dim: 16, mlp_dim: 32, layers: [32, 16]}
    - {label: pre-trained 16, name: neumf, gmf_dim: 16, mlp_dim: 32, layers: [32, 16], pretrain: true}
    - {label: mf 32, name: mf, dim: 32}
    - {label: gmf 32, name: gmf, dim: 32}
    - {label: mlp 32, name: mlp, dim: 64, layers: [64, 32]}
    - {label: neumf 32, name: neumf, gmf_dim: 32, mlp_dim: 64, layers: [64, 32]}
    - {label: pre-trained 32, name: neumf, gmf_dim: 32, mlp_dim: 64, layers: [64, 32], pretrain: true}
    - {label: mf 64, name: mf, dim: 64}
    - {label: gmf 64, name: gmf, dim: 64}
    - {label: mlp 64, name: mlp, dim: 128, layers: [128, 64]}
    - {label: neumf 64, name: neumf, gmf_dim: 64, mlp_dim: 128, layers: [128, 64]}
    - {label: pre-trained 64, name: neumf, gmf_dim: 64, mlp_dim: 128, layers: [128, 64], pretrain: true}
  tune: true
  seeds: 3
