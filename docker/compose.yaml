# COLLEXPORT_TOKEN=$(openssl rand -hex 16) docker compose -f docker/compose.yaml up --build
# Readers need no login here, so every port is published on loopback only.
name: collexport

services:
  hub:
    image: collexport-hub:0.1.0
    build: {context: .., dockerfile: docker/Dockerfile}
    environment:
      COLLEXPORT_TOKEN:  # from your shell
      COLLEXPORT_PUBLIC_URL: http://127.0.0.1:10074
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    ports: ["127.0.0.1:10074:10074"]
    depends_on: [jaeger]

  # Four ranks, of which rank 3 keeps many cyclic objects.
  demo:
    image: collexport-demo:0.1.0
    build: {context: .., dockerfile: docker/demo.Dockerfile, args: [PIP_EXTRA_INDEX_URL]}
    command: [torchrun, --nproc-per-node=4, examples/train_ddp.py, --hoarding-rank=3, --steps=20000]
    environment:
      COLLEXPORT_TOKEN:
      COLLEXPORT_HUB: http://hub:10074
      COLLEXPORT_JOB: demo
      COLLEXPORT_NODE: demo-node
      OMP_NUM_THREADS: "1"
    depends_on:
      hub: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../dashboards/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/collexport.json
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/collexport.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/collexport.yml:ro
      - ../dashboards/collexport.json:/etc/grafana/dashboards/collexport.json:ro
    ports: ["127.0.0.1:3000:3000"]

  jaeger:
    image: jaegertracing/jaeger:2.5.0
    ports: ["127.0.0.1:16686:16686"]
