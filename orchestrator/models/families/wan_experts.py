"""Wan 2.2 A14B's two experts: `transformer` for the noise levels from `boundary_ratio` up, `transformer_2` below."""

from dataclasses import replace

from orchestrator.errors import JobError
from orchestrator.job import Model
from orchestrator.models.experts import Expert
from orchestrator.models.families.wan import Wan
from orchestrator.models.io import expert_files
from orchestrator.models.io.parts import Parts


class WanExperts(Wan):
    title = "Wan 2.2 A14B"

    def __init__(self, parts: Parts, model: Model) -> None:
        self.experts = _experts_in(parts)
        self.trained_experts = tuple(one for one in self.experts if model.expert in ("both", one.name))
        self.denoiser_folder = self.trained_experts[0].part
        super().__init__(self._with_single_file(parts), model)

    @classmethod
    def suits(cls, parts: Parts) -> bool:
        return parts.has("transformer_2")

    def _with_single_file(self, parts: Parts) -> Parts:
        """Such a file holds one expert, and only its name may say which."""
        if not (parts.single and "transformer" in parts.replaced):
            return parts
        if len(self.trained_experts) > 1:
            raise JobError(
                f"{parts.single.location} holds one of the two experts of {parts.files}. Set model.expert to "
                "high_noise or low_noise, whichever it is, or give the whole model as model.path."
            )
        if (named := expert_files.expert_of(parts.single)) not in (None, given := self.trained_experts[0].name):
            cause = f"By its name {parts.single.location} is the {named} expert, and model.expert is {given}"
            raise JobError(f"{cause}. Correct that, or give the other expert's file as model.path.")
        others = {part: source for part, source in parts.replaced.items() if part != "transformer"}
        return replace(parts, replaced=others | {self.denoiser_folder: parts.single})

    def has_weights(self) -> bool:
        return super().has_weights() and not any(map(self.files.lacks_weights, self.denoisers[1:]))


def _experts_in(parts: Parts) -> tuple[Expert, ...]:
    boundary, remedy = parts.index.get("boundary_ratio"), "Restore its model_index.json"
    if not (isinstance(boundary, int | float) and 0 < boundary < 1):
        cause = f"The model {parts.files} has two experts, and its boundary_ratio is {boundary!r}"
        raise JobError(f"{cause}, which is not between 0 and 1. {remedy}.")
    if not parts.has("transformer"):
        raise JobError(f"The model {parts.files} has a transformer_2, and no transformer. {remedy}.")
    experts = Expert("high_noise", "transformer", boundary, 1), Expert("low_noise", "transformer_2", 0, boundary)
    first, second = (parts.config(one.part) for one in experts)
    if key := next((key for key in first | second if key[0] != "_" and first.get(key) != second.get(key)), None):
        raise JobError(f"The experts of {parts.files} differ in their {key}. Choose a model with two of one kind.")
    return experts
