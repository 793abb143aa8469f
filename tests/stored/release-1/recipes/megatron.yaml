format: 1
cache: ../cache
seed: 5
samples_per_step: 3
sources:
  s:
    data: ../data/megatron.idx
    epochs: 2
