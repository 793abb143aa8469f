format: 1
cache: ../cache
seed: 5
samples_per_step: 3
sources:
  s:
    data: ../data/games
    window:
      episodes: 3
      stride: 1
      samples: 6
      count: 3
      latest: true
      journal: ../data/games-journal
