"""The usual practice: a PyTorch DataLoader, the frozen encoders inside every step, and eager kernels."""

import time
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from peft import LoraConfig
from PIL import Image, ImageOps


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder: Path, side: int, tokenizer) -> None:
        self.files, self.side, self.tokenizer = sorted(folder.glob("*.jpg")), side, tokenizer

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        file = self.files[index]
        image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        image = ImageOps.fit(image, (self.side, self.side), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 127.5 - 1
        tokens = self.tokenizer(file.with_suffix(".txt").read_text(), padding="max_length", truncation=True)
        return pixels.contiguous(), torch.tensor(tokens.input_ids)


def images_per_second(
    model: Path, data: Path, side: int, batch: int, steps: int, loaders: list[int]
) -> dict[int, float]:
    """The steady rate of rank-16 LoRA training, for each number of loader workers."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    frozen = torch.float32 if device.type == "cpu" else torch.bfloat16
    pipeline = StableDiffusionPipeline.from_pretrained(model, torch_dtype=frozen).to(device)
    unet, vae, text_encoder = (
        part.requires_grad_(False) for part in (pipeline.unet, pipeline.vae, pipeline.text_encoder)
    )
    unet.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    parameters = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.data = parameter.data.float()
    optimizer, scheduler = torch.optim.AdamW(parameters, 1e-4), DDPMScheduler.from_config(pipeline.scheduler.config)
    unet.train()

    def step(pixels: torch.Tensor, tokens: torch.Tensor) -> float:
        with torch.no_grad():
            posterior = vae.encode(pixels.to(device, frozen, non_blocking=True)).latent_dist
            latents = posterior.sample() * vae.config.scaling_factor
            text = text_encoder(tokens.to(device, non_blocking=True))[0]
        noise, timesteps = torch.randn_like(latents), torch.randint(0, 1000, (len(latents),), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            prediction = unet(scheduler.add_noise(latents, noise, timesteps), timesteps, text).sample
        loss = torch.nn.functional.mse_loss(prediction.float(), noise.float())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    photos, rates, warming = Photos(data, side, pipeline.tokenizer), {}, 4
    for workers in loaders:
        # One endless epoch spares the baseline the restart of its workers.
        sampler = torch.utils.data.RandomSampler(photos, num_samples=(warming + steps + 2 * workers) * batch)
        loader = torch.utils.data.DataLoader(
            photos, batch, sampler=sampler, num_workers=workers, pin_memory=device.type == "cuda"
        )
        ends = []
        for (pixels, tokens), _ in zip(loader, range(warming + steps), strict=False):
            step(pixels, tokens)
            ends.append(time.perf_counter())
        rates[workers] = steps * batch / (ends[-1] - ends[warming - 1])
    return rates
