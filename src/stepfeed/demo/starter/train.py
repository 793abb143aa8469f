"""Train a small byte-level transformer. Run it again, and it goes on from its checkpoint.

python train.py
torchrun --nproc-per-node 2 train.py
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from rich.progress import MofNCompleteColumn, Progress
from torch import nn

import stepfeed as sf
from stepfeed.torch import accumulate, causal_lm_loss

HERE = Path(__file__).parent
CHECKPOINT = HERE / "checkpoint.pt"
LAYOUT = sf.Layout(max_tokens=1024)  # changes speed and memory, never the result
VOCABULARY = 257  # the bytes, and the end of a text


class Transformer(nn.Module):
    def __init__(self, length: int, width: int = 96, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(length, width) / 10)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        length = input_ids.shape[1]  # padding is on the right, where no real token looks
        mask = nn.Transformer.generate_square_subsequent_mask(length, input_ids.device)
        hidden = self.tokens(input_ids) / 10 + self.positions[:length] / 10
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if "RANK" in os.environ:
        dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    recipe = sf.Recipe.load(HERE / "recipe.yaml")
    feed = sf.Feed(recipe, LAYOUT)
    torch.manual_seed(recipe.seed)
    model = Transformer(recipe.max_length or LAYOUT.max_tokens).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    losses: list[float] = []
    metrics: dict[str, float] = {}
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT, device, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        feed.load_state_dict(saved["feed"])
        losses, metrics = saved["losses"], saved["metrics"]
    trained = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), disable=rank > 0) as bar:
        task = bar.add_task("training", total=len(feed), completed=len(losses))
        for step in feed:
            loss = accumulate(trained, step, causal_lm_loss, optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

            losses.append(float(loss))
            bar.update(task, advance=1, description=f"loss {loss:.3f}")
            if rank == 0 and (len(losses) % 50 == 0 or len(losses) == len(feed)):
                metrics = step.metrics
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saved |= {"feed": step.state, "losses": losses, "metrics": metrics}
                torch.save(saved, partial := CHECKPOINT.with_suffix(".partial"))
                partial.replace(CHECKPOINT)

    if dist.is_initialized():
        del trained  # DDP holds the group, whose threads must end before Python does
        dist.destroy_process_group()
    if rank == 0:
        summarize(recipe, ranks, losses, metrics)


def summarize(
    recipe: sf.Recipe, ranks: int, losses: list[float], metrics: dict[str, float]
) -> None:
    print(f"loss: {losses[0]:.2f} at the first step, {losses[-1]:.2f} after {len(losses)} steps")
    run = sf.forecast(recipe, LAYOUT, ranks)
    for name, source in run.sources.items():
        share = metrics.get(f"share/{name}", 0)
        print(f"{name}: {share:.1%} of the tokens, for a target of {source.target_share:.1%}")
    if run.batching and run.static_batching:
        ours, static = run.batching.padding, run.static_batching.padding
        print(f"padding: {ours:.1%}, where static batching has {static:.1%}")
    run.write_html(HERE / "forecast.html")
    print(f"charts: {HERE / 'forecast.html'}")


if __name__ == "__main__":
    main()
