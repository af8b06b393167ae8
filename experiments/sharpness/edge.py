"""The paper's table: full-batch gradient descent ends with a sharpness just under 2 / rate.

python -m experiments.sharpness.edge
"""

import json

import matplotlib.pyplot as plt
import torch

from exgrad.sharpness import SpectralDensity, non_uniformity, spectral_density, top_eigenvalue
from experiments import quick
from experiments.sharpness.task import IMAGES, RUNS, examples, loss_and_accuracy, network, squared_error

WIDTHS = quick.either((784, 500, 500, 500, 10), (784, 4, 10))
STEPS = quick.either({0.05: 16_000, 0.1: 8_000, 0.5: 4_000}, {0.5: 10})
PUBLISHED = {0.05: 39.3, 0.1: 19.6, 0.5: 3.9}
SAVE_EVERY = quick.either(500, 10)
MEASUREMENTS = quick.either(8, 1)


def checkpoint(lr, step):
    return RUNS / "descent" / f"lr{lr}-step{step}.pt"


def train(lr, data):
    model = network(WIDTHS, seed=0)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    # The same float32 arithmetic in oneDNN's layout, whose matrix products are twice as fast on AMD.
    inputs = data[0].to_mkldnn() if torch.backends.mkldnn.is_available() else data[0]
    for step in range(SAVE_EVERY, STEPS[lr] + 1, SAVE_EVERY):
        path = checkpoint(lr, step)
        if path.exists():
            model.load_state_dict(torch.load(path))
            continue
        for _ in range(SAVE_EVERY):
            optimizer.zero_grad()
            squared_error(model(inputs).to_dense(), data[1]).mean().backward()
            optimizer.step()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path)


def measure(lr, step, data):
    saved = checkpoint(lr, step).with_suffix(".json")
    if not saved.exists():
        model = network(WIDTHS, seed=0)
        model.load_state_dict(torch.load(checkpoint(lr, step)))
        options = {"loss": squared_error, "chunk_size": 1000}
        row = {"step": step, "sharpness": top_eigenvalue(model, data, **options)}
        row["loss"], row["accuracy"] = loss_and_accuracy(model, data)
        if step == STEPS[lr]:
            row["non_uniformity"] = non_uniformity(model, data, **options)
            density = spectral_density(model, data, steps=50, probes=1, **options)
            row["nodes"], row["weights"] = density.nodes.tolist(), density.weights.tolist()
        saved.write_text(json.dumps(row))
    return json.loads(saved.read_text())


def plot(histories):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for lr, rows in histories.items():
        steps, sharpness = [row["step"] for row in rows], [row["sharpness"] for row in rows]
        (line,) = left.plot(steps, sharpness, "o-", label=f"rate {lr}")
        left.axhline(2 / lr, color=line.get_color(), linestyle=":")
        left.plot(steps[-1] + 600, PUBLISHED[lr], "k*", markersize=10)
        nodes, weights = (torch.tensor(rows[-1][key]).double() for key in ("nodes", "weights"))
        SpectralDensity(nodes, weights).plot(right, width=0.1, label=f"rate {lr}")
    left.plot([], [], "k:", label="2 / rate")
    left.plot([], [], "k*", markersize=10, label="Wu, Ma and E")
    left.set(xlabel="step", ylabel="sharpness", title="Gradient descent on 1,000 images", ylim=(0, 43))
    left.legend(loc="center right", bbox_to_anchor=(1, 0.29), ncols=2, fontsize="small")
    right.set(title="The spectrum at the last step")
    right.legend()
    figure.savefig(IMAGES / "sharpness-edge.png", dpi=100)


def main():
    quick.parser(__doc__).parse_args()
    data, histories = examples("train", quick.either(1000, 20)), {}
    print("| rate | steps | loss | accuracy | 2 / rate | sharpness | published | non-uniformity |")
    for lr, steps in STEPS.items():
        train(lr, data)
        stride = steps // MEASUREMENTS
        histories[lr] = [measure(lr, step, data) for step in range(stride, steps + 1, stride)]
        last = histories[lr][-1]
        print(
            f"| {lr} | {steps:,} | {last['loss']:.1e} | {last['accuracy']:.1%} | {2 / lr:g} "
            f"| {last['sharpness']:.2f} | {PUBLISHED[lr]} | {last['non_uniformity']:.1f} |"
        )
    plot(histories)


if __name__ == "__main__":
    main()
