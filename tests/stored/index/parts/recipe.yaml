tokenizer: bytes
samples_per_step: 2
steps: 3
shuffle: false
cache: cache
blend: {per: step, by: samples}
sources:
  classes: {data: data/classes.jsonl, field: {text: text, label: label}}
  pairs: {data: data/pairs.jsonl, field: {prompt: q, chosen: good, rejected: bad}}
  words: {data: data/words.jsonl, field: {source: en, target: de}}
