"""The model and recipes that the Accelerate, Lightning and multi-node examples share."""

import sysconfig

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import stepfeed as sf

LIBRARY = sysconfig.get_path("stdlib")
TEXT = {"tokenizer": "bytes", "max_length": 256, "oversize": "split", "tokens_per_step": 2048}


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=257, num_hidden_layers=1, **sizes))


def training_recipe():
    code = sf.Source(f"{LIBRARY}/email/[a-z]*.py", document="paragraph")
    lr = {"type": "cosine", "start_lr": 1e-2, "stop_lr": 1e-3}
    return sf.Recipe(sources={"code": code}, steps=30, lr=lr, **TEXT)


def held_out_recipe():
    code = sf.Source(f"{LIBRARY}/json/decoder.py", document="paragraph")
    return sf.Recipe(sources={"code": code}, **TEXT)
