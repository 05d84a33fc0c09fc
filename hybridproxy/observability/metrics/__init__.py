"""What the proxy has done and how it stands, for Prometheus, the log and the status page."""

from hybridproxy.observability.metrics.monitor import Monitor

__all__ = ["Monitor"]
