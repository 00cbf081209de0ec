"""Ready-made models: topics (`lda`), ratings (`bpmf`) and networks (`mmsb`)."""

from jaxbayes.models import bpmf, lda, mmsb

__all__ = ["bpmf", "lda", "mmsb"]
