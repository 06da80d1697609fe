# yaml-language-server: $schema=../docs/job.schema.json
# An SDXL LoRA as it is commonly trained with kohya's scripts: tagged pictures in folders named like 10_name, the
# first tag kept in place, and both CLIPs trained at a lower rate. 'orchestrator import' converts a config of your own.
model:
  path: stabilityai/stable-diffusion-xl-base-1.0
  method: lora
  caption_tokens: 225
  lora: {rank: 32, alpha: 16, targets: ['attentions\..*'], text_encoder: true}
data:
  path: ./img
  resolution: 1024
  upscale: false
  shuffle_tags: true
  keep_tags: 1
  tag_dropout: 0.1
  shuffle_variants: 16
train:
  epochs: 10
  batch_size: 4
  micro_batch_size: 2
  learning_rate: 1.0e-4
  text_encoder_learning_rate: 1.0e-5
  lr_schedule: cosine_with_restarts
  lr_cycles: 3
  warmup_steps: 100
  min_snr_gamma: 5
  noise_offset: 0.0357
  snapshot_every: 250
