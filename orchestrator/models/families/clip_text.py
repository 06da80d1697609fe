"""Captions as kohya's scripts give them to CLIP: in several chunks, and from an earlier layer."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.lazy import diffusers, torch
from orchestrator.models.types import Pipeline, Tensor, Tensors, Tokenizer


def chunked(tokenizer: Tokenizer, captions: Sequence[str], chunks: int, length: int) -> Tensors:
    """Each row is `chunks` inputs of `length`, end to end. Each has its own start, end and padding."""
    room, rows = length - 2, []
    options = {"add_special_tokens": False, "truncation": True, "max_length": chunks * room}
    for ids in tokenizer(list(captions), **options)["input_ids"]:
        rows += [
            [tokenizer.bos_token_id, *ids[at : at + room], tokenizer.eos_token_id]
            for at in range(0, chunks * room, room)
        ]
    padded = torch.tensor([row + [tokenizer.pad_token_id] * (length - len(row)) for row in rows])
    mask = (torch.arange(length) < torch.tensor([[len(row)] for row in rows])).long()
    return {"input_ids": padded.view(len(captions), -1), "attention_mask": mask.view(len(captions), -1)}


def split(tokens: Tensor, chunks: int) -> Tensor:
    """A row for each chunk."""
    return tokens.reshape(len(tokens) * chunks, -1)


def joined(states: Tensor, chunks: int) -> Tensor:
    """A row for each caption again, without the first and last states of its chunks but for the outermost two."""
    if chunks == 1:
        return states
    states = states.unflatten(0, (-1, chunks))
    return torch.cat([states[:, 0, :1], states[:, :, 1:-1].flatten(1, 2), states[:, -1, -1:]], dim=1)


def encode_prompts_with(pipeline: Pipeline, encode: Callable[[Pipeline, list[str], list[str]], Tensors]) -> None:
    """Have the pipeline take its embeddings from `encode`, which gets the prompts of the first and the second CLIP."""
    cls = type(pipeline)
    stock = cls.encode_prompt

    def encode_prompt(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(stock).bind(*arguments, **options).arguments
        own, prompt, scale = given["self"], given.get("prompt"), given.get("lora_scale")
        rows = len(given["prompt_embeds"]) if prompt is None else 1 if isinstance(prompt, str) else len(prompt)
        clips = [one for name, one in own.components.items() if name.startswith("text_encoder") and scale is not None]
        for clip in clips:
            diffusers.utils.scale_lora_layers(clip, scale)
        try:
            for kind in ("", "negative_") if given.get("do_classifier_free_guidance", True) else ("",):
                if given.get(f"{kind}prompt_embeds") is None:
                    first = given.get(f"{kind}prompt") or ""
                    texts = (first, given.get(f"{kind}prompt_2") or first)
                    encoded = encode(own, *([one] * rows if isinstance(one, str) else list(one) for one in texts))
                    given[f"{kind}prompt_embeds"] = encoded["text"]
                    given |= {f"{kind}pooled_prompt_embeds": encoded["pooled"]} if "pooled" in encoded else {}
        finally:
            for clip in clips:
                diffusers.utils.unscale_lora_layers(clip, scale)
        return stock(**given)

    # A method on the instance would be a cycle, and keep the encoders on the device until the next collection.
    pipeline.__class__ = type(cls.__name__, (cls,), {"encode_prompt": encode_prompt, "__module__": cls.__module__})
