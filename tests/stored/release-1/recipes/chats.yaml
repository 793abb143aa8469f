format: 1
cache: ../cache
seed: 5
samples_per_step: 3
tokenizer: ../data/tokenizer
sources:
  s:
    data: ../data/chats.jsonl
    epochs: 2
