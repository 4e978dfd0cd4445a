# One image for every node. From the repository's root:
#   docker build -f cluster/Dockerfile -t fleetserve:cuda .
#   docker build -f cluster/Dockerfile -t fleetserve:cpu --build-arg DEVICE=cpu .
ARG DEVICE=cuda

FROM ubuntu:24.04 AS cpu
ARG EXTRAS=onnx
ENV EXTRAS=$EXTRAS \
    TORCH_INDEX=https://download.pytorch.org/whl/cpu \
    LLAMA_CUDA=OFF

# A devel image, because llama.cpp is compiled here and vLLM compiles kernels as it starts.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS cuda
ARG EXTRAS=vllm
ENV EXTRAS=$EXTRAS \
    TORCH_INDEX=https://pypi.org/simple \
    LLAMA_CUDA=ON

FROM ${DEVICE}
# KubeRay's probes need wget. `ray up` needs ssh and rsync, and boto3 on AWS.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        build-essential ca-certificates openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/fleetserve \
    && echo 'export PATH=/opt/fleetserve/bin:$PATH' > /etc/profile.d/fleetserve.sh
ENV PATH=/opt/fleetserve/bin:$PATH \
    PIP_NO_CACHE_DIR=1

WORKDIR /src
COPY constraints.txt .
# GGML_NATIVE=OFF: the nodes' CPUs may lack instructions that the build machine has.
# GGML_CUDA_NO_VMM: otherwise llama.cpp links the driver, and fails to import on a node without one.
RUN pip install -c constraints.txt --index-url "$TORCH_INDEX" torch \
    && CMAKE_ARGS="-DLLAVA_BUILD=OFF -DGGML_NATIVE=OFF -DGGML_CUDA=$LLAMA_CUDA -DGGML_CUDA_NO_VMM=ON" \
        pip install -c constraints.txt llama-cpp-python boto3

COPY pyproject.toml README.md LICENSE ./
COPY deployments deployments
COPY serve_app serve_app
# What transformers can load is cached here, or every new pod would spend seconds on asking it.
RUN pip install -c constraints.txt ".[$EXTRAS]" \
    && python -c 'import llama_cpp' \
    && XDG_CACHE_HOME=/home/ubuntu/.cache python -c \
        'from deployments.files.transformers_catalog import module_traits; module_traits("llama")' \
    && chown -R ubuntu:ubuntu /home/ubuntu/.cache \
    && install -d -o ubuntu -g ubuntu /weights /home/ubuntu/.ray

# `ray up` mounts its files under this HOME, and under /root if the image sets none.
ENV HOME=/home/ubuntu \
    HF_HOME=/weights \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1
USER ubuntu
WORKDIR /home/ubuntu
