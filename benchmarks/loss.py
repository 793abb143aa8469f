"""Memory and time of `causal_lm_loss`, against the model's own loss on full logits.

Each measurement is a process of its own, since a peak of memory cannot be undone.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

VOCABULARY, ROWS, WIDTH = 150_000, 8, 512


def measure(is_ours, labelled, hidden):
    """Return the loss, and the CPU seconds and extra bytes of a forward and backward pass."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from stepfeed.torch import causal_lm_loss

    torch.set_num_threads(1)  # so that CPU time has no waiting in it
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    ids = torch.randint(VOCABULARY, (ROWS, WIDTH))
    labels = ids.masked_fill(torch.arange(WIDTH) < WIDTH * (1 - labelled), -100)
    data = {"input_ids": ids, "labels": labels}
    before, start = peak_bytes(), time.process_time()
    if is_ours:
        loss = causal_lm_loss(model, data).sum()
    else:
        loss = model(**data, use_cache=False, num_items_in_batch=1).loss
    loss.backward()
    seconds, targets = time.process_time() - start, int((labels[:, 1:] != -100).sum())
    return loss.item() / targets, seconds, peak_bytes() - before


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=256, help="the model's hidden size")
    hidden = parser.parse_args().hidden
    print("| labelled | loss | peak MB | against full | CPU seconds | against full | mean loss |")
    print("| --- " * 7 + "|")
    for labelled in (1.0, 0.1):
        results = {}
        for name in ("full logits", "`causal_lm_loss`"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(measure, name != "full logits", labelled, hidden)
                loss, seconds, peak = results[name] = job.result()
            _, full_seconds, full_peak = results["full logits"]
            print(
                f"| {labelled:.0%} | {name} | {peak / 1e6:,.0f} | {peak / full_peak:.2f} "
                f"| {seconds:.1f} | {seconds / full_seconds:.2f} | {loss:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
