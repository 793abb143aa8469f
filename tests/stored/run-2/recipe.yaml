tokens: 0.5K
tokens_per_step: 48
tokenizer: bytes
skip_steps: {3: 2, 8: 1}
sources:
  web:
    weight: 3
    temperature: 2
    sources:
      short: {data: short.txt, document: line}
      long: {data: long.txt, document: line, epochs: 1}
  chat: {data: short.txt, document: line}
