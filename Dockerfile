# The image of cluster.yaml and jobs/kuberay-rayjob.yaml:
#
#   docker build --platform linux/amd64 --tag REGISTRY/orchestrator:1 . && docker push REGISTRY/orchestrator:1
#
# torch brings its own CUDA libraries, so a host needs only NVIDIA's driver, 580 or later.
FROM python:3.11-slim-bookworm

# `ray up` copies files with rsync and reaches the workers by SSH, KubeRay's probes may call wget, and torch.compile
# needs a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Those of the ready jobs. For more, pass --build-arg EXTRAS=bitsandbytes,edges,video,wandb.
ARG EXTRAS=bitsandbytes,edges,video
# The requirements come first, so that a change to the code does not install them again. boto3 is for the autoscaler.
COPY pyproject.toml constraints.txt README.md LICENSE /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]" boto3
COPY orchestrator /source/orchestrator
RUN pip install --no-cache-dir --no-deps --force-reinstall /source

# GKE mounts the driver's libraries at this path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /app
COPY jobs jobs
