# TRACKER_TOKEN=$(openssl rand -hex 24) docker compose -f deploy/compose.yaml up
# The page's token: docker compose -f deploy/compose.yaml exec tracker tracker token
# Nothing is stored between runs, so a second `up` starts a new job.
services:
  tracker:
    build: ..
    command: [serve, --world-size, "4", --http-port, "8080"]
    environment:
      TRACKER_TOKEN: ${TRACKER_TOKEN:?set TRACKER_TOKEN to a secret}
    ports: ["127.0.0.1:8080:8080"]

  worker:
    build: ..
    entrypoint: [tracker, run, --]
    command: [python, /examples/hello.py]
    volumes: ["../examples:/examples:ro"]
    environment:
      TRACKER_ADDRESS: tracker
      TRACKER_TOKEN: ${TRACKER_TOKEN:?set TRACKER_TOKEN to a secret}
      TRACKER_CONNECT_TIMEOUT: "120"
    shm_size: 1g
    stop_grace_period: 15s
    healthcheck: {disable: true}
    deploy: {replicas: 4}
