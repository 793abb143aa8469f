"""Steps and sightings, for people."""

from typing import Any

from stepfeed.report.terminal import Grid, console, print_grid, printable

_SHOWN = 160  # characters of a sample's text


def print_step(step: dict[str, Any], full: bool) -> None:
    out, samples = console(), step["samples"]
    rate = "" if step["lr"] is None else f", lr {step['lr']:.3g}"
    out.print(
        f"step {step['step']:,}: {len(samples):,} samples, {step['tokens']:,} tokens{rate}",
        style="bold",
    )
    for sample in samples:
        facts = [f"{sample['source']}, row {sample['row']}"]
        facts += [sample["origin"]] if sample["origin"] else []
        facts += [
            f"{sample['size']:,} tokens" + (f" from {sample['start']:,}" * bool(sample["start"]))
        ]
        facts += [f"epoch {sample['epoch']:,}"]
        facts += [f"rank {sample['rank']}, slot {sample['slot']}"] if "rank" in sample else []
        out.print()
        out.print(printable(" | ".join(facts)), style="cyan", soft_wrap=True)
        text = sample["text"]
        lines = text.split("\n") if full else [text[:_SHOWN] + "..." * (len(text) > _SHOWN)]
        for line in lines:
            out.print(f"    {printable(line)}", soft_wrap=True)


def print_sightings(found: dict[str, Any]) -> None:
    out, (first, stop), seen = console(), found["searched"], found["seen"]
    times = {0: "never", 1: "once"}.get(len(seen), f"{len(seen):,} times")
    steps = f"steps {first:,} to {stop - 1:,}" if stop > first else "no steps"
    out.print(
        f"source {found['source']!r}, row {found['row']} is seen {times} in {steps}", style="bold"
    )
    if seen:
        header = ["step", "epoch", "start", "stop"]
        print_grid(out, Grid(header, [[str(each[key]) for key in header] for each in seen], ()))
