import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_grpo_on_two_ranks_ends_with_the_weights_of_static_batching():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "grpo.py"], text=True)
    runs = re.findall(r"(\d+) tokens: reward (\S+) -> (\S+), weights within (\S+)", printed)
    assert len({budget for budget, *_ in runs}) == 3
    for _, first_reward, last_reward, difference in runs:
        assert float(last_reward) > float(first_reward)
        assert float(difference) < 1e-9


def test_embeddings_do_not_depend_on_the_budget_and_find_the_right_text(capsys):
    example = runpy.run_path(EXAMPLES / "embed_texts.py")
    example["main"]()
    assert capsys.readouterr().out.split()[1] == "shutil.rmtree"

    tokenizer = example["AutoTokenizer"].from_pretrained(example["MODEL"])
    model = example["AutoModel"].from_pretrained(example["MODEL"])
    texts = ["A sentence that goes on and on. " * 5, "Hi", "Cats sleep all day.", "Dogs bark."]
    alone = torch.cat([example["embed_all"]([text], tokenizer, model) for text in texts])
    for max_tokens in (20, 2048):
        torch.testing.assert_close(example["embed_all"](texts, tokenizer, model, max_tokens), alone)
