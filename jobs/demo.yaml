# yaml-language-server: $schema=../docs/job.schema.json
# Fine-tunes a CIFAR-10 DDPM on flat coloured shapes. `make demo` draws them with jobs/draw_shapes.py and runs this.
model:
  path: google/ddpm-cifar10-32
data:
  path: runs/demo-data
  flip: true
train:
  steps: 40
  batch_size: 8
  micro_batch_size: 4
  learning_rate: 1.0e-4
  warmup_steps: 5
validation:
  holdout: 16
  images: 8
  inference_steps: 20
