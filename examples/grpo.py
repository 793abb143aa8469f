"""GRPO on 2 ranks, under three token budgets. Each ends with the weights of static batching.

    python examples/grpo.py

A tiny policy is rewarded for repeating the first token of its prompt.
"""

import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stepfeed as sf
from stepfeed.torch import accumulate

RANKS, ROLLOUTS, EPOCHS, MINI_BATCH = 2, 3, 2, 32
PROMPTS, RESPONSES = 8, 8  # a rollout has this many prompts, and this many responses to each
VOCABULARY, END, LONGEST_PROMPT, LONGEST_RESPONSE = 6, 0, 6, 10
LAYOUTS = [sf.Layout(32), sf.Layout(100, packed=True), sf.Layout(1000, round_to=4)]


class Policy(nn.Module):
    def __init__(self, size=16):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size)
        self.positions = nn.Embedding(LONGEST_PROMPT + LONGEST_RESPONSE, size)
        self.layer = nn.TransformerEncoderLayer(size, 1, 2 * size, dropout=0, batch_first=True)
        self.head = nn.Linear(size, VOCABULARY)

    def forward(self, input_ids, position_ids):
        sample = (position_ids == 0).cumsum(1)  # attention stays inside a sample, packed or not
        hidden = ~(sample[:, :, None] == sample[:, None]).tril()
        states = self.layer(self.tokens(input_ids) + self.positions(position_ids), hidden)
        return self.head(states).log_softmax(-1)


def positions(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


@torch.no_grad()
def roll_out(policy):
    """Return a batch as RL stacks hold it: prompts padded on the left, responses on the right."""
    ids = torch.randint(1, VOCABULARY, (PROMPTS, LONGEST_PROMPT)).repeat_interleave(RESPONSES, 0)
    starts = torch.randint(LONGEST_PROMPT, (PROMPTS, 1)).repeat_interleave(RESPONSES, 0)
    mask = torch.arange(LONGEST_PROMPT) >= starts
    for _ in range(LONGEST_RESPONSE):
        mask = torch.cat([mask, mask[:, -1:] & (ids[:, -1:] != END)], 1)
        ids = torch.cat([ids, policy(ids, positions(mask[:, :-1]))[:, -1].exp().multinomial(1)], 1)

    in_response = mask[:, 1:] & (torch.arange(1, ids.shape[1]) >= LONGEST_PROMPT)
    hits = (ids[:, 1:] == ids.gather(1, starts)) & in_response
    rewards = (hits.sum(1) / in_response.sum(1)).view(PROMPTS, RESPONSES)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": positions(mask),
        "in_response": in_response,  # one shorter than the input, like log-probabilities
        "advantages": advantages.view(-1, 1) * in_response,
        "rewards": rewards.flatten(),
    }


def log_probs(model, data):
    every = model(data["input_ids"], data["position_ids"])[:, :-1]
    return every.gather(2, data["input_ids"][:, 1:, None])[..., 0]


def summed_loss(model, data):
    ratio = (log_probs(model, data) - data["old_log_probs"]).exp()
    gain = torch.minimum(ratio * data["advantages"], ratio.clamp(0.8, 1.2) * data["advantages"])
    return -(gain * data["in_response"]).sum()


def update(model, optimizer, batch, layout):
    lengths = batch["attention_mask"].sum(1)
    old = torch.zeros_like(batch["advantages"])
    with torch.no_grad():
        for micro in sf.plan_step(lengths, layout, RANKS)[dist.get_rank()]:
            sf.put_back(log_probs(model.module, sf.take(batch, micro)), batch, micro, into=old)
    dist.all_reduce(old)
    batch["old_log_probs"] = old

    for plan in sf.plan_updates(
        lengths,
        layout,
        RANKS,
        mini_batch_size=MINI_BATCH,
        epochs=EPOCHS,
        groups=torch.arange(len(lengths)) // RESPONSES,
        targets=batch["in_response"].sum(1),
    ):
        accumulate(model, plan, summed_loss, batch=batch)
        optimizer.step()
        optimizer.zero_grad()


def static_update(model, optimizer, batch):
    """The same without stepfeed: one process, and every row at its full width."""
    batch["old_log_probs"] = log_probs(model, batch).detach()
    for rows in torch.arange(PROMPTS * RESPONSES).repeat(EPOCHS).split(MINI_BATCH):
        data = {name: value[rows] for name, value in batch.items()}
        (summed_loss(model, data) / data["in_response"].sum()).backward()
        optimizer.step()
        optimizer.zero_grad()


def train(layout=None):
    """Return the final weights, and each rollout's mean reward."""
    torch.manual_seed(0)  # every rank makes the same rollouts; a real stack would share them
    policy, rewards = Policy(), []
    model = DistributedDataParallel(policy) if layout else policy
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    for _ in range(ROLLOUTS):
        batch = roll_out(policy)
        rewards.append(batch["rewards"].mean().item())
        if layout:
            update(model, optimizer, batch, layout)
        else:
            static_update(model, optimizer, batch)
    return nn.utils.parameters_to_vector(policy.parameters()), rewards


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.set_default_dtype(torch.float64)  # so that rounding cannot hide a real difference
    torch.set_num_threads(1)
    static, _ = train()
    for layout in LAYOUTS:
        weights, rewards = train(layout)
        if rank == 0:
            print(
                f"{'packed' if layout.packed else 'padded'}, {layout.max_tokens} tokens: "
                f"reward {rewards[0]:.2f} -> {rewards[-1]:.2f}, "
                f"weights within {(weights - static).abs().max():.0e} of static batching's"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (folder,), RANKS)
