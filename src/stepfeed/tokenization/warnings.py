"""What a record may lose without being bad. Each is counted, and named at every start."""

from collections.abc import Iterator, Mapping

_MANY_SKIPPED = 0.05
UNDESIRABLE = "undesirable_answers"
VERDICTS = ("label", "kto_tag")  # as TRL and LLaMA-Factory name KTO's
CAUSES = {
    UNDESIRABLE: (
        "have a `label` or `kto_tag` of false, as KTO marks a bad answer, and are trained on like "
        "the rest: leave them out with `where: label == true` or, for a loss that reads it, set "
        "`keep: [label]`"
    ),
    "unrendered_reasoning": (
        "have reasoning that the chat template leaves out, so it is not trained on: set "
        "`chat_template` to one that keeps it, or give each answer a record of its own"
    ),
    "unrendered_text": (
        "have a message of whose text the chat template leaves some out, as beside a tool call: "
        "set `chat_template` to one that keeps it"
    ),
    "unrendered_tools": (
        "have `tools` that the chat template leaves out: set `chat_template` to one that shows "
        "them, or describe them in the system prompt"
    ),
    "unknown_end_tokens": (
        "have turns that the chat template ends with a special token that the tokenizer lacks, so "
        "it is spelled in pieces, the mask spills over its edges, and the model will not stop "
        "there: use a template of this model's family, or add its tokens to the tokenizer"
    ),
    "empty_answers": "have an empty answer, which teaches only to stop: give it text or weight 0",
    "fractional_weights": "have a message whose weight is neither 0 nor 1: it counts as 1",
    "second_system_prompts": (
        "have a `system` field and another system message: the field is left out, so merge the two"
    ),
    "equal_answers": "have the same tokens as chosen and as rejected, which teaches nothing",
    "unused_system_prompts": (
        "are plain texts with a `system` that `field` leaves out: name it in a format string, "
        "such as '{system} {prompt}', or give the prompt as messages"
    ),
    "unused_inputs": (
        "have an `input` that `field` leaves out: remove `field` to read them as Alpaca, or name "
        "it in a format string, such as '{instruction} {input}'"
    ),
}


def of_losses(losses: Mapping[str, int], rows: int) -> Iterator[str]:
    """Yield what is to be said of a source with so many good rows, after its name."""
    if (bad := losses.get("bad_records", 0)) > _MANY_SKIPPED * (bad + rows):
        yield (
            f"skips {bad:,} of {bad + rows:,} records as bad ({bad / (bad + rows):.0%}), so its "
            "set-up may be at fault: set `bad_records` to error to see why"
        )
    for cause, count in losses.items():
        if cause in CAUSES:
            yield f"has {count:,} of {rows:,} records that {CAUSES[cause]}"
