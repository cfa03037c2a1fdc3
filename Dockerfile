# Builds natively on amd64 and arm64. For a GPU, add
#   --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu130
ARG PYTHON_VERSION=3.11

FROM python:${PYTHON_VERSION}-slim AS build
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/venv

# torch has a layer of its own, so that a change to the source does not download it again.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_PACKAGES="torch torchvision"
# hadolint ignore=DL3013,SC2086
RUN pip install --index-url "$TORCH_INDEX" $TORCH_PACKAGES

ARG EXTRAS=vision,safetensors,explain,grpc
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY app app
COPY relight relight
COPY workers workers
# hadolint ignore=DL3013
RUN pip install ".[$EXTRAS]"


FROM python:${PYTHON_VERSION}-slim
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home model-server \
    && install -d -o model-server -g model-server /home/model-server/model-store /home/model-server/wf-store
COPY --from=build /opt/venv /opt/venv
COPY deploy/docker/entrypoint /usr/local/bin/entrypoint
COPY --chown=1000:1000 deploy/docker/config.properties /home/model-server/config.properties

ENV PATH=/opt/venv/bin:$PATH HOME=/home/model-server PYTHONUNBUFFERED=1
ENV UVICORN_HOST=0.0.0.0 UVICORN_PORT=8080 UVICORN_TIMEOUT_KEEP_ALIVE=620
ENV HEALTH_URL=http://127.0.0.1:8080/readyz
# A number, so that Kubernetes can tell that it is not root.
USER 1000:1000
WORKDIR /home/model-server
# Archives are unpacked here, so it has to be writable even when the root is not.
VOLUME /tmp
EXPOSE 8080 8081 8082 7070 7071

HEALTHCHECK --interval=10s --start-period=5m CMD ["sh", "-c", "curl -fsSk --noproxy '*' \"$HEALTH_URL\" || exit 1"]
# tini reaps what handlers orphan. -g signals a start-up script's commands too; -e takes death by SIGTERM,
# which is how uvicorn ends a clean shutdown, for success.
ENTRYPOINT ["tini", "-g", "-e", "143", "--", "/usr/local/bin/entrypoint"]
CMD ["serve"]
