"""A JAX loop on a feed. `widths` gives each width one shape, so `jit` compiles once for each.

python examples/jax_widths.py
"""

import sysconfig

import jax
import jax.numpy as jnp

import stepfeed as sf

VOCABULARY = 257
LAYOUT = sf.Layout(max_tokens=1024, widths=[64, 128, 256])
RECIPE = sf.Recipe(
    sources={"code": sf.Source(f"{sysconfig.get_path('stdlib')}/json/*.py", document="paragraph")},
    tokenizer="bytes",
    max_length=256,
    oversize="split",
    tokens_per_step=4096,
    steps=30,
    lr={"type": "cosine", "start_lr": 40.0, "stop_lr": 4.0},
)


@jax.jit
@jax.value_and_grad
def loss_and_gradient(table, input_ids, labels, scale):
    """A micro-batch's part of the step's mean loss, for a table of next-byte logits."""
    log_probs = jax.nn.log_softmax(table)[input_ids[:, :-1], labels[:, 1:].clip(0)]
    return -scale * jnp.where(labels[:, 1:] != -100, log_probs, 0).sum()


def train(layout):
    table = jnp.zeros((VOCABULARY, VOCABULARY))
    for step in sf.Feed(RECIPE, layout):
        parts = [
            loss_and_gradient(table, batch.data["input_ids"], batch.data["labels"], batch.scale)
            for batch in step.batches
        ]
        # The parts add up to the true mean. Over several processes, add theirs too: never average.
        loss, gradient = jax.tree.map(lambda *terms: sum(terms), *parts)
        table -= step.lr * gradient
        if (step.index + 1) % 10 == 0:
            print(f"step {step.index + 1}: loss {loss:.3f}")
    return table


if __name__ == "__main__":
    train(LAYOUT)
