"""The usual practice: a PyTorch DataLoader, the frozen encoders inside every step, and eager kernels."""

import time
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from peft import LoraConfig
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, RandomSampler


class Photos(Dataset):
    def __init__(self, folder: Path, side: int, tokenizer, resampling=Image.Resampling.BILINEAR) -> None:
        """diffusers' scripts default to Lanczos, which is slower."""
        self.resampling = resampling
        self.files, self.side, self.tokenizer = sorted(folder.glob("*.jpg")), side, tokenizer

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        file = self.files[index]
        tokens = self.tokenizer(file.with_suffix(".txt").read_text(), padding="max_length", truncation=True)
        return self.pixels(file), torch.tensor(tokens.input_ids)

    def pixels(self, file: Path) -> torch.Tensor:
        image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        image = ImageOps.fit(image, (self.side, self.side), self.resampling)
        return (torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 127.5 - 1).contiguous()


class Trainer:
    """Of Stable Diffusion or SDXL, in full or by a LoRA of rank 16."""

    def __init__(self, model: Path, data: Path, side: int, method: str = "lora", stride: int = 1) -> None:
        """The VAE reads every `stride`th pixel."""
        self.stride = stride
        self.device = device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.frozen = torch.float32 if device.type == "cpu" else torch.bfloat16
        self.pipeline = pipeline = DiffusionPipeline.from_pretrained(model, dtype=self.frozen).to(device)
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                part.requires_grad_(method == "full" and part is pipeline.unet)
        if method == "lora":
            targets = ["to_q", "to_k", "to_v", "to_out.0"]
            pipeline.unet.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=targets))
        self.parameters = [parameter for parameter in pipeline.unet.train().parameters() if parameter.requires_grad]
        for parameter in self.parameters:
            parameter.data = parameter.data.float()
        self.optimizer = torch.optim.AdamW(self.parameters, 1e-4)
        self.scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
        self.photos = Photos(data, side, pipeline.tokenizer)

    def loader(self, batch: int, workers: int, **options) -> DataLoader:
        return DataLoader(self.photos, batch, num_workers=workers, pin_memory=self.device.type == "cuda", **options)

    @torch.no_grad()
    def encode(self, pixels: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pixels = pixels[..., :: self.stride, :: self.stride]
        posterior = self.pipeline.vae.encode(pixels.to(self.device, self.frozen, non_blocking=True)).latent_dist
        tokens = tokens.to(self.device, non_blocking=True)
        if "text_encoder_2" not in self.pipeline.components:
            return posterior.mean, posterior.std, self.pipeline.text_encoder(tokens)[0]
        clips = [self.pipeline.text_encoder, self.pipeline.text_encoder_2]
        outputs = [clip(tokens, output_hidden_states=True) for clip in clips]
        text = torch.cat([one.hidden_states[-2] for one in outputs], -1)
        frames = torch.tensor([[1, 1, 0, 0, 1, 1]] * len(text), device=self.device) * self.photos.side
        return posterior.mean, posterior.std, text, outputs[1][0], frames

    def step(self, mean: torch.Tensor, deviation: torch.Tensor, text: torch.Tensor, *sdxl: torch.Tensor) -> float:
        added = dict(zip(("text_embeds", "time_ids"), sdxl, strict=False))
        latents = (mean + deviation * torch.randn_like(mean)) * self.pipeline.vae.config.scaling_factor
        noise, timesteps = torch.randn_like(latents), torch.randint(0, 1000, (len(latents),), device=self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            noisy = self.scheduler.add_noise(latents, noise, timesteps)
            prediction = self.pipeline.unet(noisy, timesteps, text, added_cond_kwargs=added).sample
        loss = torch.nn.functional.mse_loss(prediction.float(), noise.float())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def images_per_second(
    model: Path, data: Path, side: int, batch: int, steps: int, loaders: list[int], *recipe: str | int
) -> dict[int, float]:
    """The steady rate with the encoders in the step, for each number of loader workers. `recipe` is the trainer's."""
    trainer, rates, warming = Trainer(model, data, side, *recipe), {}, 6
    for workers in loaders:
        # One endless epoch spares the baseline the restart of its workers.
        sampler = RandomSampler(trainer.photos, num_samples=(warming + steps + 2 * workers) * batch)
        ends = []
        for inputs, _ in zip(trainer.loader(batch, workers, sampler=sampler), range(warming + steps), strict=False):
            trainer.step(*trainer.encode(*inputs))
            ends.append(time.perf_counter())
        rates[workers] = steps * batch / (ends[-1] - ends[warming - 1])
    return rates


def encode_first(model: Path, data: Path, side: int, batch: int, epochs: int, workers: int) -> list[float]:
    """Encode everything into the device's memory, then train eagerly. Returns the time of day after each step."""
    trainer, ends = Trainer(model, data, side), []
    parts = zip(*(trainer.encode(*inputs) for inputs in trainer.loader(batch, workers)), strict=True)
    encoded = [torch.cat(part) for part in parts]
    for _ in range(epochs):
        for chosen in torch.randperm(len(trainer.photos), device=trainer.device).split(batch):
            trainer.step(*(part[chosen] for part in encoded))
            ends.append(time.time())
    return ends


def first_step(model: Path, data: Path, side: int, batch: int, workers: int) -> float:
    """The time of day after it."""
    trainer = Trainer(model, data, side)
    trainer.step(*trainer.encode(*next(iter(trainer.loader(batch, workers)))))
    return time.time()
