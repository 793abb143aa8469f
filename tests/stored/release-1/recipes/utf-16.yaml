format: 1
cache: ../cache
seed: 5
samples_per_step: 3
tokenizer: bytes
sources:
  s:
    data: ../data/utf16.jsonl
    epochs: 2
