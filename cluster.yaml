# An autoscaling cluster on AWS: ray up cluster.yaml. docs/cluster-setup.md says how to submit a job to it.
# Each group of workers scales on its own, from zero. Only the head runs while there is no job.
#
# Fill in the two values that start with REPLACE:
#   image     Build and push the Dockerfile. For a private registry, log in under initialization_commands.
#   ImageId   An Ubuntu machine image with Docker, NVIDIA's container toolkit and driver 580 or later. Ray's default
#             is too old for torch. This prints the id of AWS's Deep Learning Base image in a region:
#               aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
#                 /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
#
# Make two instance profiles first. orchestrator-worker may read and write your bucket. orchestrator-head may do that
# too, manage EC2 instances, and pass the worker's role (iam:PassRole).
cluster_name: orchestrator
max_workers: 20
upscaling_speed: 10
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # No security group is named, so Ray makes one that admits only SSH and the cluster's own nodes.

auth:
  ssh_user: ubuntu

docker:
  image: REPLACE-WITH-THE-IMAGE-OF-THE-DOCKERFILE
  container_name: ray
  # Ray picks NVIDIA's runtime on a node with GPUs, and that passes on only those that this variable names.
  run_options: [--env NVIDIA_VISIBLE_DEVICES=all, "--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 0}  # it runs the command and the stream's schedule, and no worker or pool
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &machine_image REPLACE-WITH-A-MACHINE-IMAGE-ID
      IamInstanceProfile: {Name: orchestrator-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256, VolumeType: gp3}}

  decoders:
    min_workers: 0
    max_workers: 10
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: *machine_image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: orchestrator-worker}
      BlockDeviceMappings: *disk

  # Optional, for resources.encoders={actors: 2, accelerator_type: L4}.
  encoders:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 4, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      InstanceType: g6.xlarge
      ImageId: *machine_image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: orchestrator-worker}
      BlockDeviceMappings: *disk

  # resources.accelerator_type=L40S keeps the workers on these.
  trainers:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *machine_image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: orchestrator-worker}
      BlockDeviceMappings: *disk

# These run on each host before it pulls the image. For ECR, let both profiles read it, and add:
#   aws ecr get-login-password --region us-west-2 | docker login --username AWS --password-stdin REGISTRY
initialization_commands: []

# The image has all that is needed. Left out, these would be Ray's defaults, which install packages.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  # The dashboard runs any job that it is sent, so it listens on loopback; `ray dashboard` reaches it over SSH.
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1 --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
  # Passes AWS's two-minute spot notice on to Ray, on which a run takes a checkpoint and leaves the node.
  - >-
    nohup python -m orchestrator.cluster.spot $RAY_HEAD_IP:6379 http://169.254.169.254
    >/tmp/spot.log 2>&1 </dev/null &
