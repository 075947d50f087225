# docker build -f deploy/Dockerfile -t vinotap .
# docs/install.md has the light target and the options.
FROM python:3.11-slim-bookworm AS base

# intel-opencl-icd, for Intel's GPUs.
ARG GPU_DRIVER=
# The native kernels are compiled at first use, for the CPU that they find.
RUN apt-get update && apt-get install -y --no-install-recommends g++ $GPU_DRIVER && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home vinotap \
    && install -d -o vinotap /data

COPY pyproject.toml constraints.txt README.md /source/
COPY clients/python /source/clients/python
COPY gateway /source/gateway
COPY service /source/service

ENV VINOTAP_HOST=0.0.0.0 VINOTAP_CACHE_DIR=/data/cache VINOTAP_DATA_DIR=/data/conversations
VOLUME /data
EXPOSE 8000 50051
ENTRYPOINT ["vinotap"]
CMD ["serve"]

FROM base AS light

# Extras of vinotap-runtime, such as audio,heif.
ARG EXTRAS=
COPY runtime /source/runtime
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source/runtime${EXTRAS:+[$EXTRAS]}"
USER 10001
ENV HOME=/data

# Last, so that it is the default.
FROM base AS complete

# Only the converter uses torch, so its CPU build will do.
RUN pip install --no-cache-dir --constraint /source/constraints.txt \
        --extra-index-url https://download.pytorch.org/whl/cpu /source
USER 10001
ENV HOME=/data
