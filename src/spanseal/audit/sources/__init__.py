"""One small reader for each place that a trace can come from."""

from spanseal.audit.sources.application_insights import ApplicationInsights
from spanseal.audit.sources.aspire import Aspire
from spanseal.audit.sources.jaeger import Jaeger
from spanseal.audit.sources.mlflow import Mlflow
from spanseal.audit.sources.otlp import Otlp
from spanseal.audit.sources.protocol import Source
from spanseal.audit.sources.tempo import Tempo
from spanseal.audit.sources.zipkin import Zipkin

# The first that knows a link has it, and Zipkin's API ends as Jaeger's page does.
SOURCES: tuple[Source, ...] = (Otlp(), Zipkin(), Jaeger(), Tempo(), Aspire(), Mlflow(), ApplicationInsights())
