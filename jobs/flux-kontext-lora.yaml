# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA that teaches FLUX.1 Kontext an edit, in 4 bits. It needs HF_TOKEN and the bitsandbytes extra:
#   orchestrator train jobs/flux-kontext-lora.yaml data.path=~/after data.references=~/before \
#       validation.every=250 'validation.prompts=[make it snow]' validation.references=~/street.png
model:
  path: black-forest-labs/FLUX.1-Kontext-dev
  method: lora
  lora: {rank: 16, alpha: 16}
  quantize: nf4
data:
  path: ./after  # the results, each with its instruction as the caption
  references: ./before  # the pictures to edit, with the same file names
  resolution: 1024
train:
  steps: 1500
  batch_size: 4
  micro_batch_size: 1
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
  gradient_checkpointing: auto
  snapshot_every: 250
