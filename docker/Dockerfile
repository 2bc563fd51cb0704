# One image for every role. Build it in the project's root: docker build -f docker/Dockerfile -t warptune .
# torch's wheels bring CUDA's libraries and the host brings the driver, so the base needs neither.
FROM python:3.12-slim-bookworm

# Triton compiles its launchers with gcc as it runs. sqlite3 makes backups, and tini reaps killed candidates.
# Debian withdraws a version once it has a fix, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev sqlite3 tini \
    && rm -rf /var/lib/apt/lists/*

# These take gigabytes, so they get a layer that outlasts changes to the source.
WORKDIR /src
COPY constraints.txt .
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt torch triton
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt '.[postgres,ray]'

# Without that YAML file, a Ray head asks the clouds' metadata addresses where it is.
RUN useradd --uid 10001 --create-home warptune \
    && install --directory --owner=warptune --group=warptune /data \
    && echo 'provider: {type: local}' > /home/warptune/ray_bootstrap_config.yaml
USER 10001
WORKDIR /data
ENV WARPTUNE_DB=sqlite:////data/warptune.db \
    WARPTUNE_LOG_FORMAT=json \
    TRITON_CACHE_DIR=/data/triton \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

EXPOSE 8000
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/healthz', trust_env=False).raise_for_status()"]
ENTRYPOINT ["tini", "--"]
CMD ["warptune", "serve", "--host=0.0.0.0"]
