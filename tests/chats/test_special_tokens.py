import pytest
import tokenizers
from chats.chat_kit import SIMPLE, in_file, marked, opened, recipe_of, saved, turn

import stepfeed as sf
from stepfeed.tokenization.chats.template import Template

CHAT = [turn("user", "Hi"), turn("assistant", "Yo")]


@pytest.mark.parametrize("frame", ["<go> $A", "<go> $A <end>"])
@pytest.mark.parametrize(("start", "end"), [("<go>", ""), ("", "<end>"), ("<go>", "<end>")])
def test_start_and_end_tokens_are_never_doubled(frame, start, end):
    tokenizer = saved(frame=frame)
    assert marked(opened([f"{start}a{end}", "b"], tokenizer)) == ["«<go>a<end>»", "«<go>b<end>»"]
    pair = {"prompt": f"{start}a", "completion": f"b{end}"}
    assert marked(opened([pair], tokenizer)) == ["<go>a«b<end>»"]


def test_tokens_that_only_the_settings_declare():
    from transformers import PreTrainedTokenizerFast

    declared = {"258": {"content": "<eot>", "special": True}}
    template = SIMPLE.replace("<end>", "{{ eot_token }}")
    folder = saved(template, eot_token="<eot>", added_tokens_decoder=declared)
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    for tokenizer in (folder, theirs):
        [sample] = opened([{"messages": CHAT}], tokenizer).dataset.first_samples(1)
        assert sample["input_ids"].tolist() == theirs.apply_chat_template(CHAT, return_dict=False)
        assert sample["labels"][-4:].tolist() == [-100, *theirs.encode("Yo"), 258]


def test_truncation_keeps_the_closing_token():
    cut = {"max_length": 4, "oversize": "truncate"}
    recipe = recipe_of(
        in_file([{"text": "abcdef"}, {"text": "ab"}]), saved(frame="<go> $A <end>"), cut
    )
    [gathered], [listed] = sf.Feed(recipe), sf.Feed(recipe, collate=list)
    expected = [[256, 64, 65, 257]] * 2
    assert gathered.batches[0].data["input_ids"].tolist() == expected
    assert gathered.batches[0].data["labels"][:, -1].tolist() == [257, 257]
    assert [sample["input_ids"].tolist() for sample in listed.batches[0].data] == expected
    [step] = sf.Feed(recipe.replace(tokenizer=saved()))  # a document that is cut has not ended
    assert [64, 65, 66, 67] in step.batches[0].data["input_ids"].tolist()


@pytest.mark.parametrize("lower_case", [False, True])
def test_tokenizers_whose_tokens_do_not_spell_the_text(lower_case):
    names = ["</s>", *"▁<>abcdefghijklmnopqrstuvwxyzHY", "<0xC3>", "<0xA9>"]
    model = tokenizers.models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True)
    made = tokenizers.Tokenizer(model)
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "always")
    made.add_special_tokens(["</s>"])
    if lower_case:
        made.normalizer = tokenizers.normalizers.Lowercase()
    folder = saved(SIMPLE.replace("<end>", "</s>"), bos_token=None, eos_token="</s>")
    made.save(str(folder / "tokenizer.json"))
    chat = [turn("user", "Hi é"), turn("assistant", "Yo u")] * 2
    [sample] = opened([{"messages": chat}], folder).dataset.first_samples(1)
    trained = "".join(names[label] for label in sample["labels"] if label >= 0)
    assert trained == ("yo▁u</s>" if lower_case else "Yo▁u</s>") * 2


def test_the_work_grows_as_the_number_of_answers_does(monkeypatch):
    rendered, render = [], Template.render

    def counted(self, messages, *args, **keys):
        rendered[-1] += len(messages)
        return render(self, messages, *args, **keys)

    monkeypatch.setattr(Template, "render", counted)
    for answers in (20, 200):
        rendered.append(0)
        [text] = marked(opened([{"messages": CHAT * answers}], saved(SIMPLE)))
        assert text == "<user>Hi<end><assistant>«Yo<end>»" * answers
    assert rendered[1] < 11 * rendered[0]
