"""A meter provider for one test."""

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from spanseal.tracing import reporting
from spanseal.tracing.metrics import Instruments


class Meters:
    """Stands in as the global provider, which OpenTelemetry lets a process set only once."""

    def __init__(self, monkeypatch, reader=None):
        reporting.flush()
        self.reader = reader or InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)
        monkeypatch.setattr(metrics, "get_meter_provider", lambda: self.provider)
        monkeypatch.setattr(reporting, "instruments", Instruments(self.provider.get_meter("spanseal")))

    def points(self):
        """By the metric's name."""
        reporting.flush()
        data = self.reader.get_metrics_data()
        scopes = [scope for each in (data.resource_metrics if data else ()) for scope in each.scope_metrics]
        return {metric.name: metric.data.data_points for scope in scopes for metric in scope.metrics}

    def by(self, name, *keys):
        """A metric's totals by some attributes. A histogram's is its count."""
        totals = {}
        for point in self.points().get(f"spanseal.{name}", ()):
            key = tuple(map(point.attributes.get, keys))
            key = key[0] if len(key) == 1 else key
            totals[key] = totals.get(key, 0) + (point.count if hasattr(point, "count") else point.value)
        return totals

    def total(self, name):
        return self.by(name).get(())
