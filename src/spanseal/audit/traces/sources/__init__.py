"""One small reader for each place that a trace can come from."""

from spanseal.audit.traces.sources.application_insights import ApplicationInsights
from spanseal.audit.traces.sources.aspire import Aspire
from spanseal.audit.traces.sources.jaeger import Jaeger
from spanseal.audit.traces.sources.mlflow import Mlflow
from spanseal.audit.traces.sources.otlp import Otlp
from spanseal.audit.traces.sources.protocol import Source
from spanseal.audit.traces.sources.tempo import Tempo
from spanseal.audit.traces.sources.zipkin import Zipkin

# The first that knows a link has it, and Zipkin's API ends as Jaeger's page does.
SOURCES: tuple[Source, ...] = (Otlp(), Zipkin(), Jaeger(), Tempo(), Aspire(), Mlflow(), ApplicationInsights())
