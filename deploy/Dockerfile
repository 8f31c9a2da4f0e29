# From the repository's root:
#   docker build -f deploy/Dockerfile -t ckptd:local .
#   docker build -f deploy/Dockerfile -t ckptd-trainer:local --target trainer .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml .
# The daemon never imports torch, which would make its image gigabytes larger.
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        | grep -v '^torch' > requirements.txt \
    && python -m venv /opt/ckptd \
    && /opt/ckptd/bin/pip install --no-cache-dir -r requirements.txt
COPY README.md .
COPY ckptd ckptd
COPY client client
RUN /opt/ckptd/bin/pip install --no-cache-dir --no-deps .

FROM python:3.11-slim AS base
RUN groupadd --gid 10001 ckptd \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /tmp ckptd \
    && install -d -o 10001 -g 10001 -m 0750 /run/ckptd /var/lib/ckptd
COPY --from=build /opt/ckptd /opt/ckptd
ENV PATH=/opt/ckptd/bin:$PATH CKPTD_ADDRESS=unix:/run/ckptd/ckptd.sock

# The example job. Your own image needs only `pip install` of this checkout.
FROM base AS trainer
RUN pip install --no-cache-dir torch==2.13.0
COPY deploy/train.py /opt/train.py
USER 10001:10001
CMD ["python", "/opt/train.py"]

# Stop it with `docker stop --timeout 90`: Docker's own 10 s are less than the 60 s that a drain may take.
FROM base AS daemon
ENV CKPTD_STORE=/var/lib/ckptd CKPTD_RUNTIME_DIR=/run/ckptd
USER 10001:10001
HEALTHCHECK --interval=30s --timeout=15s --start-period=30s CMD ["ckptd", "status"]
ENTRYPOINT ["ckptd"]
CMD ["serve"]
