"""Draws the headline figures from the tables of the performance page, so that the two agree."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
JOBS = (
    "top-1 and top-5 accuracy, 256 x 128256",
    "top_k, k = 5, 256 x 128256",
    "softmax, 256 x 128256",
    "sort, 1024 x 1000",
    "softmax, bfloat16, gradient, 256 x 128256",
    "sigmoid, gradient, 256 x 128256",
    "log_probs with entropy, 1024 x 32000",
    "evaluate_classes, 8 x 512 x 512 x 21",
    "softmax, gradient, 256 x 128256",
    "language model, fused, padded, 4 x 512 x 128 x 32000",
    "language model, padded, 4 x 512 x 128 x 32000",
)


def draw() -> None:
    lines = (DOCS / "performance.md").read_text().splitlines()
    rows = [
        [cell.strip() for cell in line.split("|")[1:]] for line in lines if line.startswith("|")
    ]
    speedups = {job: next(float(row[3]) for row in rows if row[0] == job) for job in JOBS}
    jobs = sorted(speedups, key=speedups.__getitem__)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jxent"}
    figure, axes = plt.subplots(figsize=(8.5, 3.8), layout="constrained")
    axes.bar_label(axes.barh(jobs, [speedups[job] for job in jobs]), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times faster than optax or plain JAX, measured on the CPU")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
