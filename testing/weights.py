"""The pretrained models that some tests use. Tests have no network, so `python -m testing.weights` downloads them."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache

VAE, T5 = "stabilityai/sd-vae-ft-mse", "google-t5/t5-small"
CAPTIONER, EMBEDDER = "HuggingFaceTB/SmolVLM-256M-Instruct", "facebook/dinov2-small"
# Fetched by name: the repositories hold their weights in other formats too, and not every mirror can list files.
FILES = {
    VAE: ["config.json", "diffusion_pytorch_model.safetensors"],
    T5: ["config.json", "model.safetensors", "spiece.model", "tokenizer.json", "tokenizer_config.json"],
    CAPTIONER: [
        *("config.json", "model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
        *("preprocessor_config.json", "processor_config.json", "chat_template.json"),
    ],
    EMBEDDER: ["config.json", "model.safetensors", "preprocessor_config.json"],
}


def folder_of(repository):
    """The repository's folder in the Hugging Face cache. Skips the test if a file is missing."""
    paths = [try_to_load_from_cache(repository, name) for name in FILES[repository]]
    if not all(isinstance(path, str) for path in paths):
        pytest.skip(f"{repository} is not in the Hugging Face cache: run `python -m testing.weights` with a network")
    return Path(paths[0]).parent


if __name__ == "__main__":
    for repository, names in FILES.items():
        for name in names:
            print(hf_hub_download(repository, name))
