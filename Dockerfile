# docker build --target cpu --tag asyncspec:cpu .
# docker build --target cuda --tag asyncspec:cuda .

FROM debian:bookworm-slim AS cpu-build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-dev python3-venv
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
COPY . /src
# An install succeeds without the kernels, so the import makes sure of them.
RUN /opt/venv/bin/pip install --no-cache-dir '/src[ray]' && /opt/venv/bin/python -c 'import asyncspec.runners.cpu._native'

# The compilers stay in this image: FlashInfer and Triton build their kernels when the server starts.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl g++ make python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir torch==2.13.0
COPY . /src
RUN /opt/venv/bin/pip install --no-cache-dir '/src[cuda,ray]' && rm -rf /src
# The user's home is /root, since that is where compose files for vLLM mount their caches. Ubuntu has a user 1000.
RUN mkdir -p /root/.cache/huggingface && chown -R 1000:0 /root && chmod -R g=u /root
ENV HOME=/root PATH=/opt/venv/bin:$PATH
USER 1000:0
WORKDIR /root
EXPOSE 8000
ENTRYPOINT ["tini", "--", "asyncspec", "serve", "--host", "0.0.0.0"]

# The last target is the default.
FROM debian:bookworm-slim AS cpu
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl python3 tini \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cpu-build /opt/venv /opt/venv
RUN useradd --uid 1000 --gid 0 --home-dir /root --no-create-home asyncspec \
    && mkdir -p /root/.cache/huggingface && chown -R 1000:0 /root && chmod -R g=u /root
ENV HOME=/root PATH=/opt/venv/bin:$PATH
USER 1000:0
WORKDIR /root
EXPOSE 8000
ENTRYPOINT ["tini", "--", "asyncspec", "serve", "--host", "0.0.0.0"]
