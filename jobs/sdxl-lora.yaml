# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA for SDXL, for a card of 10 GB or more:
#   orchestrator train jobs/sdxl-lora.yaml data.path=~/photos \
#       validation.every=250 'validation.prompts=[a photo of my dog]'
model:
  path: stabilityai/stable-diffusion-xl-base-1.0
  method: lora
  lora: {rank: 16, alpha: 16}
data:
  path: ./photos
  resolution: 1024
  caption_dropout: 0.05
train:
  steps: 1500
  batch_size: 4
  micro_batch_size: 2
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
  gradient_checkpointing: auto
  min_snr_gamma: 5
  snapshot_every: 250
