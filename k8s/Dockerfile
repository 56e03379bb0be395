# From the repository's root:  docker build -f k8s/Dockerfile --target cpu|gpu|spark -t IMAGE .
# The Python packages' versions are those of constraints.txt.

FROM apache/spark:4.3.0 AS apache-spark

FROM python:3.14-slim-bookworm AS system
# KubeRay probes its pods with wget.
RUN apt-get update && apt-get install -y --no-install-recommends tini wget && rm -rf /var/lib/apt/lists/*
# Without this file in its home, a Ray head asks the cloud metadata addresses who its provider is.
RUN useradd --uid 1000 --create-home distrec && echo '{}' > /home/distrec/ray_bootstrap_config.yaml
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0 NUMBA_CACHE_DIR=/tmp/numba
WORKDIR /opt/distrec
COPY constraints.txt ./

FROM system AS installed
# PyPI's torch brings CUDA along. For a CPU image that is gigabytes smaller, give PyTorch's CPU index here.
ARG TORCH_INDEX=
RUN pip install --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY pyproject.toml README.md ./
COPY distrec distrec
COPY jobs jobs
RUN pip install --constraint constraints.txt ".[node]" && rm -rf build distrec distrec.egg-info
WORKDIR /home/distrec

FROM installed AS gpu
# Triton comes with torch's CUDA build. It compiles its launchers, against the base image's Python headers.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN python -c "import triton"
# GKE mounts the driver in /usr/local/nvidia, where neither the dynamic linker nor Triton looks by default.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000

# It can run the Ray pods too.
FROM installed AS spark
RUN apt-get update && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint /opt/distrec/constraints.txt pyspark
ENV SPARK_HOME=/usr/local/lib/python3.14/site-packages/pyspark PYSPARK_PYTHON=/usr/local/bin/python
# What starts a driver or an executor on Kubernetes is not in the Python package.
COPY --from=apache-spark /opt/entrypoint.sh /opt/entrypoint.sh
ENTRYPOINT ["/opt/entrypoint.sh"]
USER 1000

FROM installed AS cpu
USER 1000
