format: 1
cache: ../cache
seed: 5
samples_per_step: 3
max_length: 4
oversize: split
sources:
  s:
    data: ../data/labelled.jsonl
    epochs: 2
