# yaml-language-server: $schema=../docs/job.schema.json
# DreamBooth on SDXL: a few pictures of one subject, and pictures of its class as a second data set, which keep the
# model from forgetting what other dogs look like. An epoch draws as many of them as of the subject.
model:
  path: stabilityai/stable-diffusion-xl-base-1.0
  method: lora
  lora: {rank: 8, alpha: 8, text_encoder: true}
data:
  resolution: 1024
  path:
    - {path: ./my-dog, default_caption: a photo of sks dog, repeats: 20}
    - {path: ./dogs, default_caption: a photo of a dog, regularization: true, weight: 1.0}
train:
  steps: 800
  batch_size: 2
  micro_batch_size: 1
  learning_rate: 1.0e-4
  gradient_checkpointing: auto
validation:
  every: 200
  prompts: [a photo of sks dog in a bucket, a photo of a dog]
