"""The focal losses, for classes that are far from balanced."""

import jax

from jxent._inputs import ArrayLike, options
from jxent._losses import Reduction, integer_loss, sigmoid_loss
from jxent._ops import cross_entropy, sigmoid


def sigmoid_focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    alpha: ArrayLike | None = None,
    gamma: ArrayLike = 2.0,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> jax.Array:
    """`sigmoid_binary_cross_entropy`, with less weight on the elements that are already right.

    ```text
    miss = y * sigmoid(-x) + (1 - y) * sigmoid(x)
    loss = (alpha * y + (1 - alpha) * (1 - y)) * miss ** gamma * cross_entropy
    ```

    The gradient is finite for every `gamma` and every finite logit.

    Args:
        logits: Log-odds, of any shape.
        labels: Probabilities, integers or bools in [0, 1], of the logits' shape, or a scalar.
        alpha: The weight of the positives, in [0, 1]; the negatives have the rest. A scalar, or it
            broadcasts along the trailing axes. With `None`, both weigh 1.
        gamma: At least 0. With 0, this is the cross-entropy.
        where: A mask of the elements that count, with the logits' rank.
        ignore_index: Elements with this label do not count.
        weights: One factor per element: a scalar, or an array of the logits' rank.
        reduction: `"none"`, `"sum"`, or `"mean"` over the weight of the elements that count.

    Returns:
        The loss, with the logits' shape unless reduced, in float32 or float64.

    Examples:
        >>> loss = jxent.sigmoid_focal_loss([2.0, -1.0, 3.0], [0, 0, 1], alpha=0.25)
        >>> print(*(f"{each:.4f}" for each in loss))
        1.2376 0.0170 0.0000
    """
    chosen = sigmoid.Options(alpha=options.alpha(alpha), gamma=options.gamma(gamma))
    return sigmoid_loss(logits, labels, chosen, where, ignore_index, weights, reduction)


def softmax_focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    gamma: ArrayLike = 2.0,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    class_weights: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> jax.Array:
    """`-(1 - p) ** gamma * log(p)`, where `p` is the softmax probability of each example's label.

    The gradient is finite for every `gamma` and all finite logits. The other options, and the rule
    for bad labels, are those of `softmax_cross_entropy_with_integer_labels`.

    Args:
        logits: Unnormalised log-probabilities. `-inf` removes a class.
        labels: Integers in `[0, C)`, with the logits' shape less `axis`.
        gamma: At least 0. With 0, this is the cross-entropy.
        axis: The class axis.
        where: Marks the allowed classes (the logits' rank) or the examples that count.
        ignore_index: Examples with this label do not count.
        class_weights: One factor per class, of shape `(C,)`. Not part of a mean's denominator.
        weights: One factor per example.
        reduction: `"none"`, `"sum"` or `"mean"`.

    Returns:
        The loss, with the labels' shape unless reduced, in float32 or float64.

    Examples:
        >>> print(f"{jxent.softmax_focal_loss([2.0, -1.0, 3.0], 2):.4f}")
        0.0253
    """
    chosen = cross_entropy.Options(
        class_weights=options.per_class("class_weights", class_weights), gamma=options.gamma(gamma)
    )
    return integer_loss(logits, labels, chosen, axis, where, ignore_index, weights, reduction)
