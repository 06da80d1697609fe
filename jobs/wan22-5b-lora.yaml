# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA for Wan 2.2 5B, for a card of 24 GB. With model.task=image_to_video it learns to go on from a first frame.
# It needs the video extra:
#   orchestrator train jobs/wan22-5b-lora.yaml data.path=~/clips \
#       validation.every=250 'validation.prompts=[my dog runs along a beach]'
model:
  path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
  method: lora
  lora: {rank: 32, alpha: 32}
data:
  path: ./clips
  resolution: 960  # as many pixels as 1280 × 704
  frames: [25, 49, 73, 97, 121]
  caption_dropout: 0.05
train:
  steps: 1500
  batch_size: 2
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
  snapshot_every: 250
