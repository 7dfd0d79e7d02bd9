import torch
import torchvision

from tasks.models.vision import torchvision_model
from tests.helpers import assert_same


def test_pretrained_torchvision_weights_keep_all_but_the_head(monkeypatch):
    source = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(
        torchvision.models.ResNet18_Weights, "get_state_dict", lambda *_, **__: source
    )
    model = torchvision_model("resnet18", num_classes=3, in_chans=1, weights="DEFAULT")
    assert_same(model.conv1.weight.data, source["conv1.weight"])
    assert model(torch.zeros(2, 1, 8, 8)).shape == (2, 3)
