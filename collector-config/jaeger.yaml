# For Jaeger 2, with traces in memory. It listens on every address, as a container must.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}

exporters:
  jaeger_storage_exporter: {trace_storage: recent}

extensions:
  jaeger_storage:
    backends:
      recent:
        memory: {max_traces: 50000}
  jaeger_query:
    storage: {traces: recent}
    ui: {config_file: /etc/jaeger/jaeger-ui.json}
    http: {endpoint: "0.0.0.0:16686"}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces: {receivers: [otlp], exporters: [jaeger_storage_exporter]}
