# One machine with NVIDIA GPUs, and SQLite.
name: warptune

services:
  warptune:
    image: warptune
    build: {context: .., dockerfile: docker/Dockerfile}
    environment:
      WARPTUNE_TOKEN: ${WARPTUNE_TOKEN:?set it in docker/.env}
      WARPTUNE_READ_TOKEN: ${WARPTUNE_READ_TOKEN:-}
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    volumes: ["data:/data"]
    restart: unless-stopped
    stop_grace_period: 30s
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  data:
