# A daemon, an S3 server and the example job. No port is published.
#   export MINIO_PASSWORD=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml run --build --rm train
#   docker compose -f deploy/compose.yaml exec ckptd ckptd ls example
name: ckptd

x-s3: &s3
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_ACCESS_KEY_ID: ckptd
  AWS_SECRET_ACCESS_KEY: &password ${MINIO_PASSWORD:?choose one of at least 8 characters}
  AWS_DEFAULT_REGION: us-east-1

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  minio:
    <<: *confined
    build:
      # conda-forge's build, which is the one that ckptd is tested against.
      dockerfile_inline: |
        FROM condaforge/miniforge3
        RUN conda install --yes minio-server && install -d -o 10001 -g 10001 /data
        USER 10001:10001
    command: [minio, server, --certs-dir, /tmp/certs, /data]
    environment:
      MINIO_ROOT_USER: ckptd
      MINIO_ROOT_PASSWORD: *password
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: ["objects:/data"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/minio/health/cluster')"]
      interval: 5s
      retries: 12

  # ckptd never creates a bucket.
  bucket:
    <<: *confined
    build: &daemon-image {context: .., dockerfile: deploy/Dockerfile, target: daemon}
    entrypoint:
      - python
      - -c
      - |
        import contextlib, botocore.session
        s3 = botocore.session.Session().create_client("s3")
        with contextlib.suppress(s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket="checkpoints")
    environment: *s3
    depends_on:
      minio: {condition: service_healthy}

  ckptd:
    <<: *confined
    build: *daemon-image
    environment:
      <<: *s3
      CKPTD_STORE: s3://checkpoints
      CKPTD_BUDGET: 1GiB
      CKPTD_DRAIN: 60s
      CKPTD_SCRATCH: /var/lib/ckptd
    mem_limit: 2g
    stop_grace_period: 90s
    restart: unless-stopped
    volumes: ["sockets:/run/ckptd", "scratch:/var/lib/ckptd"]
    depends_on:
      bucket: {condition: service_completed_successfully}

  # It learns the store's name from the daemon, and needs the credentials to read from it.
  train:
    <<: *confined
    build: {context: .., dockerfile: deploy/Dockerfile, target: trainer}
    environment: *s3
    stop_grace_period: 90s
    volumes: ["sockets:/run/ckptd:ro"]
    depends_on:
      ckptd: {condition: service_healthy}

volumes:
  objects:
  scratch:
  sockets:
