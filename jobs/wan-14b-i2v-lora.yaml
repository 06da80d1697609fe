# yaml-language-server: $schema=../docs/job.schema.json
# An image-to-video LoRA for Wan 2.1 14B in fp8, for a card of 24 GB, which offloads blocks. It needs the video extra:
#   orchestrator train jobs/wan-14b-i2v-lora.yaml data.path=~/clips \
#       validation.every=250 'validation.prompts=[{prompt: my dog runs, references: dog.jpg}]'
model:
  path: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
  method: lora
  lora: {rank: 32, alpha: 32}
  quantize: fp8
data:
  path: ./clips
  resolution: 640  # as many pixels as 832 × 480
  frames: [17, 33]  # 81 need a card of 48 GB
  caption_dropout: 0.05
train:
  steps: 1500
  batch_size: 2
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
  snapshot_every: 250
