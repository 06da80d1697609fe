# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA for FLUX.2 dev in 4 bits; add data.references to teach an edit. It needs HF_TOKEN and the bitsandbytes extra:
#   orchestrator train jobs/flux2-dev-lora.yaml data.path=~/photos \
#       validation.every=250 'validation.prompts=[a photo of my dog]'
model:
  path: black-forest-labs/FLUX.2-dev
  method: lora
  lora: {rank: 16, alpha: 16}
  quantize: nf4
data:
  path: ./photos
  resolution: 1024
train:
  steps: 1000
  batch_size: 4
  micro_batch_size: 1
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
  gradient_checkpointing: auto
  snapshot_every: 250
