"""Run with Energon on the path: prepares the folders here, and notes what its loader gives."""

import json
from pathlib import Path


def main():
    from megatron import energon
    from megatron.energon.tools.prepare import command as prepare

    config = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)

    class Undecoded(energon.DefaultTaskEncoder):
        decoder = None

    def samples_of(path, split):
        options = {"worker_config": config, "batch_size": None, "task_encoder": Undecoded()}
        loader = energon.get_loader(energon.get_val_dataset(path, split_part=split, **options))
        return [[s.__key__, s.text.decode(), s.__subflavors__] for s in loader]

    for name in "abc":
        options = ["--non-interactive", "--no-progress", "--num-workers=1", "--split-ratio=3,1,1"]
        options += ["--sample-type=TextSample", '--field-map={"text": "md,txt"}']
        prepare([str(Path(name).absolute()), *options], standalone_mode=False)
    split = Path("a/.nv-meta/split.yaml")
    split.write_text(split.read_text().replace("exclude: []", Path("exclude.txt").read_text()))

    found = {split: samples_of("a", split) for split in ("train", "val", "test")}
    found["mix"] = samples_of("mix.yaml", "train")
    blend = energon.load_dataset("mix.yaml").get_datasets(
        training=True, split_part="train", worker_config=config
    )
    found["shares"] = {each.dataset.path.name: each.weight for each in blend.datasets}
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
