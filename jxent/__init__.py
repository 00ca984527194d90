"""Right, fast cross-entropy losses, sorting, top-k and top-k accuracy for JAX."""

from jxent import _serialization, tf  # noqa: F401 (`_serialization` registers types with JAX.)
from jxent._accuracy import in_top_k, label_rank, top_k_accuracy
from jxent._class_metrics import ClassMetrics
from jxent._classes import confusion_matrix, evaluate_binary, evaluate_classes
from jxent._divergence import linear_softmax_divergence, softmax_divergence
from jxent._evaluate import evaluate
from jxent._focal import sigmoid_focal_loss, softmax_focal_loss
from jxent._linear import linear_evaluate, linear_softmax_cross_entropy, linear_top_k
from jxent._log_probs import (
    LogProbs,
    linear_log_probs,
    linear_top_log_probs,
    log_probs,
    top_log_probs,
)
from jxent._losses import (
    sigmoid_binary_cross_entropy,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from jxent._metrics import Metrics
from jxent._reference import force_reference
from jxent._registry import LOSSES, get_loss
from jxent._sorting import TopK, argsort, gather, sort, top_k

__all__ = [
    "LOSSES",
    "ClassMetrics",
    "LogProbs",
    "Metrics",
    "TopK",
    "argsort",
    "confusion_matrix",
    "evaluate",
    "evaluate_binary",
    "evaluate_classes",
    "force_reference",
    "gather",
    "get_loss",
    "in_top_k",
    "label_rank",
    "linear_evaluate",
    "linear_log_probs",
    "linear_softmax_cross_entropy",
    "linear_softmax_divergence",
    "linear_top_k",
    "linear_top_log_probs",
    "log_probs",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softmax_divergence",
    "softmax_focal_loss",
    "sort",
    "tf",
    "top_k",
    "top_k_accuracy",
    "top_log_probs",
]
