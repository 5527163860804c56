# Jaeger, the Collector and the viewer, on loopback. These containers have not been run: see docs/testing.md.
name: spanseal

services:
  jaeger:
    image: jaegertracing/jaeger:2.23.0
    command: [--config, /etc/jaeger/jaeger.yaml]
    volumes:
      - ./jaeger.yaml:/etc/jaeger/jaeger.yaml:ro
      - ./jaeger-ui.json:/etc/jaeger/jaeger-ui.json:ro
    ports: ["127.0.0.1:16686:16686"]

  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config, /etc/collector.yaml]
    environment:
      COLLECTOR_HOST: 0.0.0.0
      DECISION_WAIT: ${DECISION_WAIT:-30s}
      KEEP_PERCENT: ${KEEP_PERCENT:-100}
    volumes: ["./collector.yaml:/etc/collector.yaml:ro"]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318", "127.0.0.1:8889:8889"]
    depends_on: [jaeger]

  viewer:
    build:
      context: ..
      dockerfile_inline: |
        FROM python:3.13-slim
        COPY pyproject.toml README.md LICENSE /source/
        COPY src /source/src
        RUN pip install --no-cache-dir "/source[viewer]"
        ENTRYPOINT ["spanseal"]
    command:
      - serve
      - --host=0.0.0.0
      - --ledger=/ledger/spanseal.db
      - --backend=http://jaeger:16686
      - --trace-url=http://localhost:16686/trace/{trace_id}
    environment:
      SPANSEAL_VIEWER_TOKEN: ${SPANSEAL_VIEWER_TOKEN:?set it to a secret of 16 or more characters}
    volumes: ["${LEDGER_FOLDER:?set it to the folder that holds spanseal.db}:/ledger:ro"]
    ports: ["127.0.0.1:8640:8640"]
    restart: on-failure  # It exits while there is no ledger yet.
    depends_on: [jaeger]
