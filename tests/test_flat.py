import torch

from exgrad.flat import FlatSpace

PARAMETERS = {
    "matrix": torch.zeros(2, 3, dtype=torch.bfloat16),
    "scalar": torch.zeros((), dtype=torch.float64),
    "empty": torch.zeros(0, 4, dtype=torch.float32),
}


def test_a_stack_of_vectors_comes_back_from_its_tree():
    space, vectors = FlatSpace(PARAMETERS), torch.arange(14.0, dtype=torch.float64).view(2, 7)
    tree = space.unflatten(vectors)
    assert [(part.shape[1:], part.dtype) for part in tree.values()] == [
        (p.shape, p.dtype) for p in PARAMETERS.values()
    ]
    assert tree["scalar"].tolist() == [6, 13]
    torch.testing.assert_close(space.flatten(dict(reversed(tree.items())), 2), vectors)
    assert space.unflatten(vectors, widened=True)["matrix"].dtype == torch.float32
    assert space.precision == torch.bfloat16


def test_a_tree_is_added_in_place():
    space = FlatSpace(PARAMETERS)
    vector = space.spread({"matrix": 1.0, "scalar": 0.1, "empty": 5.0})
    space.add_(vector, {name: p + 1 for name, p in PARAMETERS.items()}, alpha=2)
    assert vector.tolist() == [3] * 6 + [2.1]
