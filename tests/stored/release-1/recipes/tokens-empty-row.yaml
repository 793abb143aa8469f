format: 1
cache: ../cache
seed: 5
samples_per_step: 3
sources:
  s:
    data: ../data/empty-row.jsonl
    epochs: 2
    bad_records: skip
