format: 1
cache: ../cache
seed: 5
samples_per_step: 3
tokenizer: bytes
sources:
  s:
    data: ../data/prose.txt
    epochs: 2
    document: line
