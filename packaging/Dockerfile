# Octavo and PyTorch on CUDA 12.9. Building needs no GPU. From the repository's root:
#
#   docker build -f packaging/Dockerfile -t octavo .
#   docker run --rm --gpus all octavo

FROM nvidia/cuda:12.9.1-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev python3-venv
RUN python3 -m venv /opt/build
COPY . /source
ARG ARCHITECTURES=75-real,80-real,89,90a,100-real,120-real
RUN /opt/build/bin/pip wheel --no-deps --wheel-dir /wheels /source \
    -C cmake.define.OCTAVO_CUDA_ARCHITECTURES="${ARCHITECTURES}"

# PyTorch brings cuBLASLt, cuDNN and NVRTC, so this image needs no toolkit.
FROM nvidia/cuda:12.9.1-base-ubuntu24.04
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}
# The last release whose default wheel is for CUDA 12.
ARG TORCH=torch==2.10.*
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl "${TORCH}" numpy
CMD ["python", "-m", "octavo", "doctor"]
