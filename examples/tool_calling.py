"""Teach SmolLM2 to call a tool. The loss is on its calls and its answers, and on nothing else.

python examples/tool_calling.py
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepfeed as sf
from stepfeed.torch import accumulate, causal_lm_loss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--samples-per-step", type=int, default=4)
args = parser.parse_args()

TEMPLATE = Path(__file__).with_name("tool_calls.jinja")  # the model's own leaves out tools
TOOLS = [{"type": "function", "function": {"name": "multiply", "parameters": ["a", "b"]}}]


def chat(a, b):
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    return [
        {"role": "user", "content": f"What is {a} times {b}?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


chats = [{"messages": chat(a, b), "tools": TOOLS} for a in range(11, 99, 9) for b in range(3, 9)]
# One tokenizer trains and generates, so the model is asked in the tokens that it was taught in.
tokenizer = AutoTokenizer.from_pretrained(args.model, chat_template=TEMPLATE.read_text())
recipe = sf.Recipe(
    sources={"products": chats},
    tokenizer=tokenizer,
    steps=args.steps,
    samples_per_step=args.samples_per_step,
    lr=1e-4,
)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for step in sf.Feed(recipe, sf.Layout(max_tokens=512, packed=True)):
    loss = accumulate(model, step, causal_lm_loss, optimizer)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step.index}: loss {loss:.3f} on {step.targets} of {step.tokens} tokens")

asked = tokenizer.apply_chat_template(
    chat(37, 12)[:1], TOOLS, add_generation_prompt=True, return_tensors="pt"
)
print(tokenizer.decode(model.generate(**asked, max_new_tokens=36)[0]))
