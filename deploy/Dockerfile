# docker build -f deploy/Dockerfile -t vinotap .
FROM python:3.11-slim-bookworm

COPY pyproject.toml constraints.txt README.md /source/
COPY clients/python /source/clients/python
COPY gateway /source/gateway
COPY service /source/service
# The native kernels are compiled at first use, for the CPU that they find.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# Only the converter uses torch, so its CPU build will do.
RUN pip install --no-cache-dir --constraint /source/constraints.txt \
        --extra-index-url https://download.pytorch.org/whl/cpu /source \
    && useradd --uid 10001 --no-create-home vinotap \
    && install -d -o vinotap /data

USER 10001
ENV HOME=/data VINOTAP_HOST=0.0.0.0 VINOTAP_CACHE_DIR=/data/cache VINOTAP_DATA_DIR=/data/conversations
VOLUME /data
EXPOSE 8000 50051
ENTRYPOINT ["vinotap"]
CMD ["serve"]
