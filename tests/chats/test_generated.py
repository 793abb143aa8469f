"""Under any template, only the assistant is trained, and none of it is lost without a count."""

import re

from chats.chat_kit import byte_tokenizer, calling, turn
from hypothesis import given, settings
from hypothesis import strategies as st

from stepfeed.tokenization.records import encode_records
from stepfeed.tokenization.shapes import Shape
from stepfeed.tokenization.tokenizer import HuggingFaceTokenizer

DEFINITION = byte_tokenizer().to_str().encode()
NOISE = st.sampled_from(["", " ", "\n", "é🙂", "<end>", "assistant\n", "<assistant>", '"{'])


@st.composite
def templates(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    head = one_of("<ROLE>", "<go>ROLE\n", "### ROLE:\n")
    end = one_of("<end>", "<end>\n", " <end> ", "", "\n\n")
    content = one_of("m.content", "m.content | trim", "m.content if not m.tool_calls else ''")
    thinks = one_of("true", "false", "loop.last")
    calls = one_of("m.tool_calls or ()", "m.tool_calls or ()", "()")
    roles = one_of("true", "m.role != 'system'", "m.role != 'tool'")
    body = (
        f"{{% if m.thinking and {thinks} %}}<think>{{{{ m.thinking }}}}</think>{{% endif %}}"
        f"{{{{ {content} }}}}{{% for c in {calls} %}}<call>{{{{ c.function.name }}}}"
        "{{ c.function.arguments | tojson }}</call>{% endfor %}"
    ) + f"{{{{ {end!r} }}}}"
    if draw(st.booleans()):
        marks = "{% generation %}" + body + "{% endgeneration %}"
        body = f"{{% if m.role == 'assistant' %}}{marks}{{% else %}}{body}{{% endif %}}"
    opening = f"{{{{ {head!r}.replace('ROLE', m.role) }}}}"
    if draw(st.booleans()):  # a result, and what follows it, stay inside the assistant's turn
        inside = "m.role == 'tool' or (loop.previtem and loop.previtem.role == 'tool')"
        opening = f"{{% if {inside} %}}|{{% else %}}{opening}{{% endif %}}"
    prompt = f"{{{{ {head.replace('ROLE', 'assistant')!r} if add_generation_prompt }}}}"
    return f"{{% for m in messages if {roles} %}}{opening}{body}{{% endfor %}}{prompt}"


@st.composite
def chats(draw):
    """Each text has a name: A for those to be trained on, and X for all others."""
    numbers = iter(range(1000))

    def text(letter):
        return f"{draw(NOISE)}{letter}{next(numbers)};{draw(NOISE)}"

    chat = [turn("system", text("X"))] * draw(st.booleans())
    for left in reversed(range(draw(st.integers(1, 3)))):
        chat.append(turn("user", text("X")))
        if draw(st.booleans()):
            asks = calling(f"A{next(numbers)};", {"key": text("A")})
            chat += [asks | {"content": text("A") * draw(st.booleans())}, turn("tool", text("X"))]
        weight = int(not left or draw(st.booleans()))
        thinking = {"thinking": text("XA"[weight])} if draw(st.booleans()) else {}
        chat.append(turn("assistant", text("XA"[weight]), weight=weight, **thinking))
    return chat


@settings(max_examples=200)
@given(templates(), chats())
def test_only_the_assistant_is_trained_and_nothing_vanishes(template, chat):
    config = {"eos_token": "<end>", "chat_template": template}
    tokenizer = HuggingFaceTokenizer("generated", DEFINITION, config)
    encoded = encode_records([{"messages": chat}], Shape("chat", ("messages",)), tokenizer, False)
    if encoded.bad:
        assert "the chat template leaves out" in encoded.bad[0]
        return
    ids, labels = encoded.tokens.ids, encoded.tokens.labels
    seen, trained = tokenizer.decode(ids), tokenizer.decode(labels[labels >= 0])
    names = set(re.findall(r"[AX]\d+;", str(chat)))
    assert "X" not in trained
    assert all(name in trained for name in names if name[0] == "A" and name in seen)
    lost = set(encoded.dropped) - {"unknown_end_tokens"}  # which is about the tokenizer
    assert bool(lost) == any(name not in seen for name in names)
