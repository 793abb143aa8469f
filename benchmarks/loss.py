"""Memory and time of `causal_lm_loss`, against the model's own loss on full logits.

Each measurement is a process of its own, since a peak of memory cannot be undone.
"""

import argparse
import multiprocessing
import resource
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

VOCABULARY, ROWS, WIDTH = 150_000, 8, 512


def measure(is_ours, labelled, hidden, device):
    """Return the loss, and the seconds and extra bytes of a forward and backward pass."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from stepfeed.torch import causal_lm_loss

    torch.set_num_threads(1)  # so that CPU time has no waiting in it
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    ids = torch.randint(VOCABULARY, (ROWS, WIDTH))
    labels = ids.masked_fill(torch.arange(WIDTH) < WIDTH * (1 - labelled), -100)
    model, data = model.to(device), {"input_ids": ids.to(device), "labels": labels.to(device)}

    def run():
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            if is_ours:
                loss = causal_lm_loss(model, data).sum()
            else:
                loss = model(**data, use_cache=False, num_items_in_batch=1).loss
        loss.backward()
        return loss.item() / int((labels[:, 1:] != -100).sum())

    if device == "cuda":
        before = torch.cuda.memory_allocated()
        seconds = min(timeit.repeat(run, number=1, repeat=10))
        return run(), seconds, torch.cuda.max_memory_allocated() - before
    before, start = peak_bytes(), time.process_time()
    return run(), time.process_time() - start, peak_bytes() - before


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=256, help="the model's hidden size")
    parser.add_argument("--gpu", action="store_true", help="in bfloat16, the best of 10 passes")
    args = parser.parse_args()
    settings = args.hidden, "cuda" if args.gpu else "cpu"
    print("| labelled | loss | peak MB | against full | seconds | against full | mean loss |")
    print("| --- " * 7 + "|")
    for labelled in (1.0, 0.1):
        results = {}
        for name in ("full logits", "`causal_lm_loss`"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(measure, name != "full logits", labelled, *settings)
                loss, seconds, peak = results[name] = job.result()
            _, full_seconds, full_peak = results["full logits"]
            print(
                f"| {labelled:.0%} | {name} | {peak / 1e6:,.0f} | {peak / full_peak:.2f} "
                f"| {seconds:.3g} | {seconds / full_seconds:.2f} | {loss:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
