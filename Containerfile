# An image with memtrace and the distribution's bcc. docs/install.md says how to build and run it.
# BASE is any image of Debian 12, Ubuntu 22.04 or a later release.
ARG BASE=debian:12-slim
FROM ${BASE}

COPY pyproject.toml README.md /src/
COPY tools/setup tools/common.sh /src/tools/
COPY bpf /src/bpf
COPY memtrace /src/memtrace
RUN PIP_NO_CACHE_DIR=1 /src/tools/setup \
    && apt-get clean \
    && rm -rf /src /var/lib/apt/lists/*

WORKDIR /out
ENTRYPOINT ["memtrace"]
CMD ["--help"]
