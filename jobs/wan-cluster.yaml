# yaml-language-server: $schema=../docs/job.schema.json
# A LoRA for Wan 2.1 14B on the cluster of cluster.yaml: CPU nodes decode the videos, L4s encode them, and L40Ss train.
# docs/cluster-setup.md says how to submit it. Its command, with your own bucket:
#   orchestrator train jobs/wan-cluster.yaml data.path=s3://BUCKET/clips output=s3://BUCKET/runs/wan
model:
  path: Wan-AI/Wan2.1-T2V-14B-Diffusers
  method: lora
  lora: {rank: 32, alpha: 32}
  quantize: fp8  # which halves what each worker offloads
data:
  path: ./clips
  resolution: 640  # as many pixels as 832 × 480
  frames: [17, 33, 49, 65, 81]
  caption_dropout: 0.05
train:
  steps: 3000
  batch_size: 16  # two micro-batches for each of eight workers, so that long and short clips can be evened out
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 100
  snapshot_every: 250
cache:
  max_gb: 500  # the latents of a clip of 81 frames take 4.3 MB
resources:
  workers: [2, 8]
  accelerator_type: L40S
  encoders: {actors: [1, 2], accelerator_type: L4}
