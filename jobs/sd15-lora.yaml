# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA for Stable Diffusion 1.5, on one GPU or several:
#   orchestrator train jobs/sd15-lora.yaml data.path=~/photos \
#       validation.every=250 'validation.prompts=[a photo of my dog]'
model:
  path: stable-diffusion-v1-5/stable-diffusion-v1-5
  method: lora
  lora: {rank: 16, alpha: 16}
data:
  path: ./photos
  resolution: 512
train:
  steps: 1000
  batch_size: 8
  micro_batch_size: 4
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
