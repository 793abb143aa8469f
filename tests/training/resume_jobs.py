"""One run, written for each trainer as its users would, with checkpoints and a sudden death."""

import json
import os
import signal
from functools import cache

import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from training import toys
from transformers import TrainerCallback, TrainingArguments

import stepfeed as sf
from stepfeed.integrations.lightning import FeedModule
from stepfeed.integrations.transformers import FeedTrainer
from stepfeed.torch import accumulate, causal_lm_loss

SOURCES = {"long": toys.documents(20, seed=1), "short": toys.documents(30, seed=2, longest=8)}
HELD_OUT = toys.documents(10, seed=3)
STEPS, SAVED_AFTER, KILLED_AFTER = 7, 4, 5
MAX_NORM = 0.5


def rate(step):
    return 0.01 * 0.8**step


def recipe(**changes):
    settings = {"sources": SOURCES, "steps": STEPS, "tokens_per_step": 160, "lr": rate}
    return sf.Recipe(**settings | changes)


def held_out_feed(layout):
    return sf.Feed(sf.Recipe(sources={"held_out": HELD_OUT}, samples_per_step=4), layout)


def feed_by_tokens():
    """Three steps of 16 tokens, or more once `short` has all the weight."""
    sources = {"long": [[1] * 8] * 9, "short": sf.Source([[2] * 2] * 9, weight=0)}
    return sf.Feed(sf.Recipe(sources={"g": sf.Group(sources)}, tokens=48, samples_per_step=2))


def growing_feed(folder):
    """It has three steps so far, and asking for a fourth is an error."""
    log = sf.EpisodeLog(folder)
    for sample in HELD_OUT[:3]:
        log.append({"input_ids": [sample["input_ids"]]})
    source = sf.Source(log, window=sf.Window(episodes=1, timeout=0))
    return sf.Feed(sf.Recipe(sources={"log": source}, samples_per_step=1))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), eps=1e-6, weight_decay=0)


@cache
def static_run(steps=STEPS):
    """Return the weights, each step's loss and the held-out loss, from one big batch a step."""
    model, losses = toys.tiny_hf(), []
    optimizer = adamw(model)
    for step in sf.Feed(recipe(steps=steps)):
        batch = toys.padded([SOURCES[sample.source][sample.row] for sample in step.samples])
        loss = model(**batch).loss
        loss.backward()
        clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.param_groups[0]["lr"] = rate(step.index)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return toys.flat(model.parameters()), losses, toys.big_batch_loss(model, HELD_OUT).item()


def assert_static_weights(model, steps=STEPS):
    assert toys.relative_error(toys.flat(model.parameters()), static_run(steps)[0]) < 1e-5


def die_when_due(done, resume):
    if done == KILLED_AFTER and not resume:
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def loop(model, optimizer, feed, save, resume, **options):
    seen = {}
    for step in feed:
        accumulate(model, step, causal_lm_loss, optimizer, **options)
        if "group" in options:
            for weight in model.parameters():
                dist.all_reduce(weight.grad)
                weight.grad /= dist.get_world_size()
        clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        seen[step.index] = list(step.samples)
        if step.index + 1 == SAVED_AFTER:
            save()
        die_when_due(step.index + 1, resume)
    return {"weights": toys.flat(model.parameters()), "samples": seen}


def plain(folder, layout, resume, wrap=None):
    model, feed = toys.tiny_hf(), sf.Feed(recipe(), layout)
    parts = {"model": model, "optimizer": adamw(model), "feed": feed}
    if resume:
        for name, state in torch.load(folder / "last.pt").items():
            parts[name].load_state_dict(state)

    def save():
        if dist.get_rank() == 0:
            torch.save(
                {name: part.state_dict() for name, part in parts.items()}, folder / "last.pt"
            )

    if wrap:
        return loop(wrap(model), parts["optimizer"], feed, save, resume)
    return loop(model, parts["optimizer"], feed, save, resume, group=dist.group.WORLD)


def ddp(folder, layout, resume):
    return plain(folder, layout, resume, DistributedDataParallel)


def fsdp(folder, layout, resume):
    model, feed = toys.tiny_hf(), sf.Feed(recipe(), layout)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = adamw(model)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments, "feed": json.dumps(feed.state_dict())}

    if resume:
        dcp.load(saved := state(), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved["weights"], optim_state_dict=saved["moments"]
        )
        feed.load_state_dict(json.loads(saved["feed"]))
    return loop(model, optimizer, feed, lambda: dcp.save(state(), checkpoint_id=folder), resume)


def accelerate(folder, layout, resume):
    accelerator, model = Accelerator(cpu=True), toys.tiny_hf()
    model, optimizer = accelerator.prepare(model, adamw(model))
    accelerator.register_for_checkpointing(feed := sf.Feed(recipe(), layout))
    if resume:
        accelerator.load_state(folder)
    return loop(
        model,
        optimizer,
        feed,
        lambda: accelerator.save_state(folder),
        resume,
        backward=accelerator.backward,
        no_sync=lambda: accelerator.no_sync(model),
    )


def training_arguments(folder, **changes):
    settings = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "optim": "adamw_torch"}
    settings |= {"adam_epsilon": 1e-6, "max_grad_norm": MAX_NORM, "logging_steps": 1}
    return TrainingArguments(str(folder), **settings | {"save_steps": SAVED_AFTER} | changes)


def trainer(folder, layout, resume):
    class Death(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            die_when_due(state.global_step, resume)

    arguments = training_arguments(
        folder, eval_strategy="steps", eval_steps=STEPS, average_tokens_across_devices=False
    )
    trainer = FeedTrainer(
        toys.tiny_hf(),
        arguments,
        train_dataset=sf.Feed(recipe(), layout),
        eval_dataset=held_out_feed(layout),
        callbacks=[Death()],
    )
    trainer.train(resume_from_checkpoint=resume)
    logs = trainer.state.log_history
    return {
        "weights": toys.flat(trainer.model.parameters()),
        "losses": [entry["loss"] for entry in logs if "loss" in entry],
        "held_out": [entry["eval_loss"] for entry in logs if "eval_loss" in entry][-1],
    }


class Module(FeedModule):
    def configure_optimizers(self):
        return adamw(self.model)


def lightning_trainer(folder, **changes):
    settings = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(default_root_dir=folder, **settings | changes)


class ShardedModule(Module):
    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


def lightning_fsdp(folder, layout, resume):
    strategy = ModelParallelStrategy(
        data_parallel_size=dist.get_world_size(), tensor_parallel_size=1
    )
    return lightning_ddp(folder, layout, resume, ShardedModule, strategy)


def lightning_ddp(folder, layout, resume, kind=Module, strategy="ddp"):
    feed = sf.Feed(recipe(), layout)
    module = kind(toys.tiny_hf(), feed, val_feed=held_out_feed(layout), max_grad_norm=MAX_NORM)
    trainer = lightning_trainer(
        folder,
        strategy=strategy,
        devices=dist.get_world_size(),
        plugins=[TorchElasticEnvironment()],
        enable_checkpointing=True,
        callbacks=[
            ModelCheckpoint(folder, "saved", every_n_train_steps=SAVED_AFTER),
            LambdaCallback(on_train_batch_end=lambda t, *_: die_when_due(t.global_step, resume)),
        ],
    )
    trainer.fit(module, ckpt_path=folder / "saved.ckpt" if resume else None)
    held_out = trainer.callback_metrics["val_loss"].item()
    return {"weights": toys.flat(module.parameters()), "held_out": held_out}
