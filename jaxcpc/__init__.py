"""Contrastive Predictive Coding in JAX: a fused InfoNCE loss, models, a trainer and probes.

Names are imported on first use, so that the command line answers before JAX has loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcpc.data.source import DataWarning
    from jaxcpc.evaluation.embedding import Embeddings, embed
    from jaxcpc.evaluation.few_labels import Classifier, fine_tune
    from jaxcpc.evaluation.linear import Probe, probe
    from jaxcpc.information import mutual_information
    from jaxcpc.loss import InfoNCEMetrics, encode_in_chunks, info_nce, info_nce_with_metrics
    from jaxcpc.models.audio import AudioCPC
    from jaxcpc.models.cpc import CPC
    from jaxcpc.models.image import ImageCPC
    from jaxcpc.models.layers import GRU, Predictor
    from jaxcpc.models.mingru import MinGRU
    from jaxcpc.models.objective import CPCMetrics, cpc_loss
    from jaxcpc.models.sequence import SequenceCPC
    from jaxcpc.models.text import TextCPC
    from jaxcpc.training.loading import load
    from jaxcpc.training.run import Run, TrainingWarning
    from jaxcpc.training.step import TrainState, make_step
    from jaxcpc.training.train import train

_MODULES = {
    "data.source": ["DataWarning"],
    "evaluation.embedding": ["Embeddings", "embed"],
    "evaluation.few_labels": ["Classifier", "fine_tune"],
    "evaluation.linear": ["Probe", "probe"],
    "information": ["mutual_information"],
    "loss": ["InfoNCEMetrics", "encode_in_chunks", "info_nce", "info_nce_with_metrics"],
    "models.audio": ["AudioCPC"],
    "models.cpc": ["CPC"],
    "models.image": ["ImageCPC"],
    "models.layers": ["GRU", "Predictor"],
    "models.mingru": ["MinGRU"],
    "models.objective": ["CPCMetrics", "cpc_loss"],
    "models.sequence": ["SequenceCPC"],
    "models.text": ["TextCPC"],
    "training.loading": ["load"],
    "training.run": ["Run", "TrainingWarning"],
    "training.step": ["TrainState", "make_step"],
    "training.train": ["train"],
}

__all__ = [
    "CPC",
    "GRU",
    "AudioCPC",
    "CPCMetrics",
    "Classifier",
    "DataWarning",
    "Embeddings",
    "ImageCPC",
    "InfoNCEMetrics",
    "MinGRU",
    "Predictor",
    "Probe",
    "Run",
    "SequenceCPC",
    "TextCPC",
    "TrainState",
    "TrainingWarning",
    "cpc_loss",
    "embed",
    "encode_in_chunks",
    "fine_tune",
    "info_nce",
    "info_nce_with_metrics",
    "load",
    "make_step",
    "mutual_information",
    "probe",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            if module.startswith(("models", "training", "evaluation")):
                importlib.import_module("jaxcpc.versions")
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
