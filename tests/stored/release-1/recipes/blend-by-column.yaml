format: 1
cache: ../cache
seed: 5
samples_per_step: 3
blend:
  by: score
sources:
  a:
    data: ../data/scored.parquet
    weight: 1
  b:
    data: ../data/scored.parquet
    weight: 2
