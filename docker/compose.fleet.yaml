# The machine that leads a fleet; it needs no GPU. Each GPU machine runs compose.node.yaml.
name: warptune-fleet

x-warptune: &warptune
  image: warptune
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    postgres: {condition: service_healthy}

x-secrets: &secrets
  WARPTUNE_TOKEN: ${WARPTUNE_TOKEN:?set it in docker/.env}
  WARPTUNE_READ_TOKEN: ${WARPTUNE_READ_TOKEN:-}
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: warptune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}
    # For the scheduler, which is on the host's network.
    ports: ["127.0.0.1:54320:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=warptune]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  # It goes on answering while the scheduler restarts.
  api:
    <<: *warptune
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [warptune, serve, --host=0.0.0.0, --no-workers]
    environment:
      <<: *secrets
      WARPTUNE_DB: postgresql://warptune@postgres/warptune
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]

  # Ray's head, and the scheduler, which must run on one of Ray's nodes.
  scheduler:
    <<: *warptune
    pull_policy: never
    command:
      - sh
      - -c
      - >-
        ray start --head --node-ip-address=${RAY_HEAD:?set it in docker/.env} --port=6379
        --num-cpus=0 --num-gpus=0 --include-dashboard=false --object-store-memory=500000000
        && exec warptune serve --ray=${RAY_HEAD}:6379 --port=8001
    environment:
      <<: *secrets
      WARPTUNE_DB: postgresql://warptune@127.0.0.1:54320/warptune
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in docker/.env}
    # Ray's nodes call each other on ports of their own choosing.
    network_mode: host
    shm_size: 1gb
    healthcheck: {disable: true}

volumes:
  postgres:
