"""Prompts with settings of their own."""

import pytest

from orchestrator import Job, JobError

LEAST = {"model": {"path": "m"}, "data": {"path": "d"}}


def test_text_stays_text_and_a_mapping_keeps_only_its_own_keys():
    prompts = "validation.prompts=[a, {prompt: b, size: 768 X 512, seed: 0, negative_prompt: ''}]"
    job = Job.from_dict(LEAST, [prompts, "validation.width=64", "validation.negative_prompt=dull"])
    own = {"prompt": "b", "size": "768x512", "seed": 0, "negative_prompt": ""}
    assert job.to_dict()["validation"]["prompts"] == ["a", own]
    assert Job.from_dict(job.to_dict()) == job
    shared = {"inference_steps": 25, "guidance_scale": "auto"}
    assert job.validation.pictures == [
        shared | {"prompt": "a", "width": 64, "negative_prompt": "dull"},
        shared | {"prompt": "b", "width": 768, "height": 512, "seed": 0, "negative_prompt": ""},
    ]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("{a fox: red}", "Text with a colon goes in 'single quotes'"),
        ("{prompt: a, sed: 3}", "no key 'sed'. Its keys are prompt, negative_prompt"),
        ("{prompt: a, size: 768*512}", "as in 768x512"),
        ("{prompt: a, size: 64x9000}", "from 8 to 8192"),
        ("{prompt: a, size: 64x64, width: 32}", "not both"),
        ("{prompt: a, seed: -1}", "validation.prompts.seed is '-1'"),
        ("{prompt: a, lora_strength: nan}", "validation.prompts.lora_strength is 'nan'"),
    ],
)
def test_a_wrong_prompt_is_explained(prompt, message):
    with pytest.raises(JobError, match=message):
        Job.from_dict(LEAST, [f"validation.prompts=[{prompt}]"])


def test_an_override_reaches_one_prompt():
    settings = LEAST | {"validation": {"prompts": ["a", {"prompt": "b", "seed": 1}]}}
    job = Job.from_dict(settings, ["validation.prompts.0.size=32x16", "validation.prompts[1].seed=2"])
    assert job.to_dict()["validation"]["prompts"] == [{"prompt": "a", "size": "32x16"}, {"prompt": "b", "seed": 2}]
    assert settings["validation"]["prompts"] == ["a", {"prompt": "b", "seed": 1}]
    with pytest.raises(JobError, match="no such prompt"):
        job.replace({"validation.prompts.2.seed": 2})
