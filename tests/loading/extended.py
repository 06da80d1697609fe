"""A field, an encoder, an objective and a method, each one class and one line. Run as a program, it trains with them.

The job's keys are made from the registry when they are first imported, so this needs a process of its own.
"""

import sys

from orchestrator import registry

registry.FIELDS["loss_mask"] = registry.FieldEntry("added:Mask", "Where the loss counts.")
registry.ENCODERS["colour"] = "added:Colour"
registry.OBJECTIVES["masked"] = "added:Masked"
registry.METHODS["biases"] = "added:Biases"
sys.modules["orchestrator.added"] = sys.modules[__name__]

import torch  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

from orchestrator.loading.fields import ImageField  # noqa: E402
from orchestrator.models.encoders import EncoderSpec  # noqa: E402
from orchestrator.models.families.stable_diffusion import StableDiffusion  # noqa: E402
from orchestrator.models.method import Method  # noqa: E402
from orchestrator.models.objectives import Objective, squared_error  # noqa: E402
from orchestrator.models.tensors import normalized  # noqa: E402
from testing.helpers import column, counting  # noqa: E402
from testing.in_process import train_here  # noqa: E402
from testing.pipelines import untracked  # noqa: E402


class Mask(ImageField):
    pass


class Colour(EncoderSpec):
    """With a module that the family does not know. Its output is the red channel, so it shows what the image was."""

    module, title, fields = "colour", "colour encoder", ("image",)

    def is_used(self):
        return True

    def load(self, precision):
        return torch.nn.Identity()

    def identity(self):
        return "1"

    def encode(self, module, inputs, captions):
        return {"red": module(normalized(inputs["image"]))[:, 0]}

    def values(self, side):
        return side * side


class Masked(Objective):
    def loss(self, predict, inputs):
        mask = torch.nn.functional.interpolate(inputs["loss_mask"][:, :1], inputs["clean"].shape[2:])
        prediction = predict(inputs["clean"] + inputs["noise"], 1000 * inputs["quantiles"])
        return squared_error(mask * prediction, mask * inputs["noise"])


class Biases(Method):
    title, export_formats = "biases", ("diffusers",)

    def build(self, modules, frozen):
        for name, parameter in modules[self.family.denoiser_folder].named_parameters():
            parameter.requires_grad_(name.endswith(".bias"))

    def export(self, weights, format, side, folder):
        save_file(dict(weights), folder / "biases.safetensors")


def train(model, folder, name):
    varied = ("data.crop=random", "data.flip=true", "data.max_aspect=1", "cache.write=always")
    job = untracked(model, f"{folder}/data", f"{folder}/{name}", f"data.loss_mask={folder}/masks", *varied)
    with (
        counting(StableDiffusion, "predict") as predicted,
        counting(Colour, "encode") as encoded,
        counting(Masked, "loss") as losses,
    ):
        run = train_here(job.replace({"model.method": "biases"}))
    inputs = [call.args[-1] for call in predicted.call_args_list if not call.args[-1]["clean"].is_meta]
    real_losses = sum(not call.args[-1]["clean"].is_meta for call in losses.call_args_list)  # and not the FLOP count's
    seen = {key: torch.cat([one[key] for one in inputs]) for key in ("loss_mask", "red", "weights")}
    counts = {"encodings": encoded.call_count, "losses": real_losses, "images": run.summary["images_encoded"]}
    return seen | counts | {"grad_norm": column(run, "grad_norm")}


if __name__ == "__main__":
    model, folder = sys.argv[1:]
    StableDiffusion.objective_name = "masked"
    torch.save({name: train(model, folder, name) for name in ("cold", "warm")}, f"{folder}/seen.pt")
