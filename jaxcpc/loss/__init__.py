"""The InfoNCE loss, the choice of its negatives, and its device kernels."""

from jaxcpc.loss.api import InfoNCEMetrics, info_nce, info_nce_with_metrics

__all__ = ["InfoNCEMetrics", "info_nce", "info_nce_with_metrics"]
