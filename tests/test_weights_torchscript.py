"""A TorchScript module trains as it does in PyTorch."""

import pytest
import torch
from weight_files import (
    PROGRAM,
    Autoencoder,
    assert_same,
)

pytest_plugins = ["weight_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_torchscript_trains_on_two_ranks_as_in_pytorch(run, tmp_path, backend):
    torch.manual_seed(0)
    model, data = Autoencoder(), torch.randn(5, 2, 2, 3, 4)
    torch.jit.script(model).save(tmp_path / "model.pt")
    torch.save(data, tmp_path / "data.pt")
    run(PROGRAM, "train", tmp_path, ranks=2, backend=backend)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in data:
        optimizer.zero_grad()
        model.loss(step).backward()
        optimizer.step()
    weights = torch.load(tmp_path / "weights.0", weights_only=True)
    torch.testing.assert_close(weights, model.state_dict() | {"calls": torch.tensor(10)})
    assert_same(torch.load(tmp_path / "weights.1", weights_only=True), weights)
    assert_same(torch.jit.load(tmp_path / "trained.1").state_dict(), weights)
