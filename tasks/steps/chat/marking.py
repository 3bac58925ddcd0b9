"""Show a conversation's text, with brackets around the tokens that are learnt."""

from itertools import groupby

from tokenizers import Tokenizer

from tensorprep.tasks.core.tokens import IGNORED

_EDGE, _MOST_STRETCHES = 60, 9  # the characters shown at each end of a stretch


def marked_text(tokenizer: Tokenizer, tokens: list[int], labels: list[int]) -> str:
    """Return the text with ⟦ and ⟧ around each learnt stretch. Long stretches lose their middle."""
    stretches = []
    for is_learnt, run in groupby(zip(tokens, labels, strict=True), lambda t: t[1] != IGNORED):
        text = tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
        text = text if len(text) <= 2 * _EDGE else f"{text[:_EDGE]} … {text[-_EDGE:]}"
        stretches.append(f"⟦{text}⟧" if is_learnt else text)
    if len(stretches) > _MOST_STRETCHES:
        half = _MOST_STRETCHES // 2
        stretches[half:-half] = [" … "]
    return "".join(stretches).replace("\n", "\\n")
