# The training images (targets `train-cuda` and `train-cudnn`). The second has every layer of the
# first but the worker's, so a node with either needs little more for the other. The worker comes
# last, so that an upgrade of Stoker is a few megabytes.
ARG CUDA_IMAGE=docker.io/nvidia/cuda:12.8.1-runtime-ubuntu24.04
ARG WORKER_IMAGE=stoker-worker:0.1.0

FROM ${WORKER_IMAGE} AS worker

FROM ${CUDA_IMAGE} AS python
# In a virtual environment, `pip install` and `uv pip install` both work as they are.
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 UV_LINK_MODE=copy
# GKE mounts the driver here, and leaves finding it to the image.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates git git-lfs python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && pip install --no-cache-dir uv==0.9.5
WORKDIR /workspace

FROM python AS train-cuda
COPY --from=worker /stoker-worker /usr/local/bin/

FROM python AS train-cudnn
# It is the version that PyTorch 2.8 to 2.10 ask for, so their `packages` need no copy of their own.
ARG CUDNN_PACKAGE=libcudnn9-cuda-12=9.10.2.21-1
# cuDNN is from NVIDIA's repository, which its images have set up. torch.compile needs the rest.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        "${CUDNN_PACKAGE}" g++ python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=worker /stoker-worker /usr/local/bin/
