# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA for each of Wan 2.2 A14B's two experts in fp8, for a card of 24 GB, which offloads blocks. With
# model.expert=high_noise or low_noise, only that one trains. It needs the video extra:
#   orchestrator train jobs/wan22-a14b-lora.yaml data.path=~/clips \
#       validation.every=250 'validation.prompts=[my dog runs along a beach]'
model:
  path: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  method: lora
  lora: {rank: 32, alpha: 32}
  quantize: fp8
data:
  path: ./clips
  resolution: 640  # as many pixels as 832 × 480
  frames: [17, 33]  # 81 need a card of 48 GB
  caption_dropout: 0.05
train:
  steps: 3000
  batch_size: 2
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
  timestep_shift: 5  # which gives the high-noise expert 37% of the steps
  snapshot_every: 250
