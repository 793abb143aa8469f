tokens_per_step: 99
cache: cache
sources:
  games:
    data: games
    episode: file
    window: {unit: samples, episodes: 6, min_episodes: 3, count: 3, journal: journal, timeout: 0}
