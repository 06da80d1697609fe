# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA that teaches FLUX.2 klein an edit, trained on the undistilled base:
#   orchestrator train jobs/flux2-klein-edit-lora.yaml data.path=~/after data.references=~/before \
#       validation.every=250 'validation.prompts=[make it snow]' validation.references=~/street.png
model:
  path: black-forest-labs/FLUX.2-klein-base-4B
  method: lora
  lora: {rank: 16, alpha: 16}
data:
  path: ./after  # the results, each with its instruction as the caption
  references: ./before  # the pictures to edit, with the same file names, or a list of such folders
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
