"""transformers' processors without torchvision, which it asks for on behalf of code that these models never run."""

import transformers

from orchestrator.models.types import Tokenizer


class Qwen2VLProcessor(transformers.Qwen2VLProcessor):
    """Without its video processor: a processor's parts are those that its `__init__` names."""

    def __init__(
        self, image_processor: object = None, tokenizer: Tokenizer = None, chat_template: str | None = None, **_: object
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


class Qwen3VLProcessor(transformers.Qwen3VLProcessor):
    def __init__(
        self, image_processor: object = None, tokenizer: Tokenizer = None, chat_template: str | None = None, **_: object
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


WITHOUT_TORCHVISION: dict[str, type] = {
    "Qwen3VLProcessor": Qwen3VLProcessor,
    "Qwen2VLProcessor": Qwen2VLProcessor,
    "Qwen2_5_VLProcessor": Qwen2VLProcessor,
    "PixtralProcessor": transformers.AutoTokenizer,  # FLUX.2 dev gives it only text, which it hands to its tokenizer
}
