"""The InfoNCE loss, the choice of its negatives, and its device kernels."""

from jaxcpc.loss.api import info_nce, info_nce_with_metrics
from jaxcpc.loss.chunks import encode_in_chunks
from jaxcpc.loss.objective import InfoNCEMetrics

__all__ = ["InfoNCEMetrics", "encode_in_chunks", "info_nce", "info_nce_with_metrics"]
