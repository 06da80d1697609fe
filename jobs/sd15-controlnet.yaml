# yaml-language-server: $schema=../docs/job.schema.json
# A ControlNet for Stable Diffusion 1.5 that follows edges. It needs the edges extra:
#   orchestrator train jobs/sd15-controlnet.yaml data.path=s3://bucket/photos \
#       validation.every=1000 'validation.prompts=[a red fox]' 'validation.controls=[dog.jpg]'
model:
  path: stable-diffusion-v1-5/stable-diffusion-v1-5
  method: controlnet
data:
  path: ./photos
  resolution: 512
  conditioning: canny
  caption_dropout: 0.5  # so that it learns to read the edges, and not only the caption
train:
  steps: 10000
  batch_size: 32
  micro_batch_size: 4
  learning_rate: 1.0e-5
