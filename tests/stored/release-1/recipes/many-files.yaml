format: 1
cache: ../cache
seed: 5
samples_per_step: 3
tokenizer: bytes
steps: 5
sources:
  s:
    data: ../data/many
    epochs: 2
