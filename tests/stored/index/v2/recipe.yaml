samples_per_step: 2
shuffle: false
cache: cache
sources:
  classes: {data: data/a.jsonl, keep: {gain: token}}
  clips: {data: ../../webdataset/shard.tar, weight: 0}
