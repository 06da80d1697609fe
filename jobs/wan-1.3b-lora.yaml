# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA for Wan 2.1 1.3B from clips of up to five seconds, for a card of 24 GB or less. It needs the video extra:
#   orchestrator train jobs/wan-1.3b-lora.yaml data.path=~/clips \
#       validation.every=250 'validation.prompts=[my dog runs along a beach]'
model:
  path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  method: lora
  lora: {rank: 32, alpha: 32}
data:
  path: ./clips
  resolution: 640  # as many pixels as 832 × 480
  frames: [17, 33, 49, 65, 81]
  caption_dropout: 0.05
train:
  steps: 1500
  batch_size: 2
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
  snapshot_every: 250
