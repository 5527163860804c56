"""Sends the service's metrics where OpenTelemetry's own variables say, and nowhere if they name no endpoint."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource

from spanseal.errors import BadInput

_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}


@contextmanager
def exporting_metrics() -> Iterator[None]:
    if not _setting("ENDPOINT"):
        yield
        return
    if not (package := _PACKAGES.get(protocol := _setting("PROTOCOL") or "http/protobuf")):
        raise BadInput(f"The OTLP protocol {protocol} is not supported. Use http/protobuf or grpc.")
    exporter = import_module(f"opentelemetry.exporter.otlp.proto.{package}.metric_exporter").OTLPMetricExporter()
    resource = Resource.create({SERVICE_NAME: "spanseal-gate"}).merge(OTELResourceDetector().detect())
    provider = MeterProvider([PeriodicExportingMetricReader(exporter)], resource, shutdown_on_exit=False)
    metrics.set_meter_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_METRICS_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
