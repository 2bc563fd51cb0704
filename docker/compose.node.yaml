# A machine with NVIDIA GPUs, as a node of the fleet that compose.fleet.yaml leads.
name: warptune-node

services:
  node:
    image: warptune
    build: {context: .., dockerfile: docker/Dockerfile}
    command:
      - ray
      - start
      - --address=${RAY_HEAD:?set it in docker/.env}:6379
      - --object-store-memory=500000000
      - --block
    environment:
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in docker/.env}
    network_mode: host
    shm_size: 1gb
    volumes: ["builds:/data"]
    healthcheck: {disable: true}
    # A node ends when it loses its head, and this makes it join the next.
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  builds:
