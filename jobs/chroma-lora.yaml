# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA for Chroma:
#   orchestrator train jobs/chroma-lora.yaml data.path=~/photos \
#       validation.every=250 'validation.prompts=[a photo of my dog]'
model:
  path: lodestones/Chroma1-HD
  method: lora
  lora: {rank: 16, alpha: 16}
data:
  path: ./photos
  resolution: 1024
  caption_dropout: 0.05
train:
  steps: 1500
  batch_size: 4
  micro_batch_size: 1
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
  gradient_checkpointing: auto
  snapshot_every: 250
