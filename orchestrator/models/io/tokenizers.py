"""Tokenizers that would load and then misread every caption. transformers fills in whatever a folder lacks."""

import json
import re
from collections.abc import Collection

from orchestrator.models.types import Tokenizer

_WHOLE = "tokenizer.json"
_VOCABULARIES = {
    "CLIP": ("vocab.json", "merges.txt"),
    "Qwen2": ("vocab.json", "merges.txt"),
    "T5": ("spiece.model",),
    "Gemma": ("tokenizer.model",),
}
_CAPTIONS = ("a red fox", "a big dog")
_SYMBOL = re.compile(r"(##)?.(</w>)?|<.*>|\[.*\]", re.DOTALL)  # a letter, a byte or a reserved token
_MOST_UNMERGED = 0.1


def missing_file(class_name: str, names: Collection[str]) -> str | None:
    """What a folder with these files lacks. Other classes may need no file, so they are judged once loaded."""
    files = _VOCABULARIES.get(class_name.partition("Tokenizer")[0])
    if files is None:
        return None
    if _WHOLE not in names and (absent := [name for name in files if name not in names]):
        return f"it has no vocabulary ({_WHOLE}, or {' and '.join(absent)}, is missing or empty)"
    return None if "tokenizer_config.json" in names else "its tokenizer_config.json is missing or empty"


def fault(tokenizer: Tokenizer) -> str | None:
    if not hasattr(tokenizer, "get_vocab"):  # another package's family may have a processor in its place
        return None
    one, other = tokenizer(list(_CAPTIONS), add_special_tokens=False)["input_ids"]
    if one == other:
        return f"it has no vocabulary ('{_CAPTIONS[0]}' and '{_CAPTIONS[1]}' get the same tokens)"
    if tokenizer.is_fast and _lacks_merges(tokenizer):
        return "its merges are missing or cut off, so that words fall apart into letters"
    return None


def _lacks_merges(tokenizer: Tokenizer) -> bool:
    """In byte-pair encoding, each token of several symbols is the result of a merge."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if model["type"] != "BPE":
        return False
    words = {token for token in model["vocab"] if not _SYMBOL.fullmatch(token)} - set(tokenizer.get_added_vocab())
    prefix = model["continuing_subword_prefix"] or ""
    unmerged = words - {left + right.removeprefix(prefix) for left, right in model["merges"]}
    return len(unmerged) > _MOST_UNMERGED * len(words)
