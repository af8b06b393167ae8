import math

import pytest
import torch
from matplotlib import pyplot

from exgrad import ExgradError
from exgrad.optim.comparing.result import Comparison
from exgrad.optim.comparing.rival import Run
from tests.optim.comparing.problems import TRAIN, X, linear, quickly


def test_verdicts_come_from_pairs():
    finals = {"a": [1.0, 2.0, 3.0], "b": [1.10, 2.11, 3.12], "c": [1.5, 1.9, 3.2], "d": [0.1, math.inf, 0.1]}
    reported = {
        (name, 0, seed): Run([(0, 0.0, 5.0), (1, 1.0, loss)])
        for name, losses in finals.items()
        for seed, loss in enumerate(losses, start=1)
    }
    result = Comparison({(name, 0, 0): reported[name, 0, 1] for name in finals}, reported)
    assert result.table["verdict"].tolist() == ["baseline", "worse", "level", "failed"]
    assert result.table["difference"]["b"] == pytest.approx(0.11)
    assert result.against("b")["verdict"].tolist() == ["better", "baseline", "level", "failed"]


class Brittle(torch.optim.SGD):
    def step(self, closure=None):
        if self.defaults["lr"] > 0.1:
            raise RuntimeError("too fast")
        return super().step(closure)


def test_failures_are_results(capsys):
    rivals = {
        "brittle": Brittle,
        "_[/broken$\\x$": lambda parameters, lr: 1 / 0,
        "nan": lambda parameters, lr: torch.optim.SGD(parameters, lr, weight_decay=math.inf),
        "deaf": lambda parameters, lr: torch.optim.SGD(parameters, 0.5),
    }
    result = quickly(rivals, progress=True)
    assert result.table["rate"]["brittle"] == 2**-4
    assert result.table["verdict"].tolist()[1:3] == ["failed", "failed"]
    assert result.table["note"].tolist() == [
        "",
        "ZeroDivisionError at step 1: division by zero",
        "diverged by step 3",
        "no rate on one side of this one was worse",
    ]
    assert "nan: diverged" in str(result)
    assert "brittle, rate 1, seed 0" in capsys.readouterr().err
    figure = result.plot()
    figure.canvas.draw()
    assert [len(axes.lines) for axes in figure.axes] == [4, 4, 4]
    pyplot.close(figure)


def unseeded():
    model = linear()
    model.bias.data[0] = torch.Generator().seed() % 10**6
    return model


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_model": linear()}, "function that builds"),
        ({"make_model": lambda: None}, "torch.nn.Module"),
        ({"make_model": unseeded}, "different weights"),
        ({"make_model": lambda: linear().requires_grad_(False)}, "no trainable"),
        ({"optimizers": {}}, "no rivals"),
        ({"optimizers": [torch.optim.SGD]}, "no rivals"),
        ({"optimizers": {"sgd": torch.optim.SGD(linear().parameters())}}, "for each run"),
        ({"optimizers": {"sgd": lambda parameters: None}}, "for each run"),
        ({"steps": 0}, "steps=0"),
        ({"seeds": 1.5}, "seeds=1.5"),
        ({"batch_size": 33}, "from 1 to 32"),
        ({"first_rates": {"other": 0.1}}, "first_rates"),
        ({"first_rates": {"sgd": 0}}, "first_rates"),
        ({"schedule": lambda step: 1 - step}, "schedule"),
        ({"schedule": "cosine"}, "schedule"),
        ({"train": iter([TRAIN])}, "one-shot"),
        ({"train": (X[:0], TRAIN[1][:0])}, "empty"),
        ({"train": (TRAIN[0], TRAIN[1] + 5)}, "Number the classes"),
        ({"validation": (TRAIN[0] / 0, TRAIN[1])}, "not finite"),
        ({"loss": torch.nn.CrossEntropyLoss()}, "reduction='none'"),
        ({"folder": __file__}, "another folder"),
        ({"folder": 3}, "folder"),
    ],
)
def test_bad_arguments_are_refused_before_training(arguments, message, monkeypatch):
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: pytest.fail("it trained"))
    with pytest.raises(ExgradError, match=message):
        quickly(**arguments)
