"""Against other libraries, where they define the same average."""

import pytest
import torch_ema
from diffusers.training_utils import EMAModel
from torch.optim import swa_utils
from torch.testing import assert_close

import ema
from tests.helpers import net

# These tests load into averages with other settings on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:the loaded state changes")


def torch_ema_peer(model, warm):
    peer = torch_ema.ExponentialMovingAverage(model.parameters(), 0.8, use_num_updates=warm)
    return peer, peer.update, lambda: peer.shadow_params


def diffusers_peer(model, **options):
    peer = EMAModel(model.parameters(), 0.8, **options)
    return peer, lambda: peer.step(model.parameters()), lambda: peer.shadow_params


def averaged_model_peer(model, **options):
    peer = swa_utils.AveragedModel(model, **options)
    return peer, lambda: peer.update_parameters(model), lambda: list(peer.parameters())


PEERS = {
    "torch_ema": (lambda m: torch_ema_peer(m, False), {"decay": 0.8}),
    "torch_ema warm": (lambda m: torch_ema_peer(m, True), {"decay": ema.Warmup(0.8)}),
    "diffusers": (diffusers_peer, {"decay": ema.Warmup(0.8), "start": 1}),
    "diffusers power": (
        lambda m: diffusers_peer(
            m, use_ema_warmup=True, inv_gamma=2, power=0.75, update_after_step=3
        ),
        {"decay": ema.InversePower(0.8, 2, 0.75), "start": 3},
    ),
    "swa": (averaged_model_peer, {"decay": ema.Uniform()}),
    "averaged_model": (
        lambda m: averaged_model_peer(m, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8)),
        {"decay": 0.8, "start": 1},
    ),
}


def agree(r, theirs):
    weights = r.avg.weights()
    assert_close(
        [weights[name] for name, _ in r.model.named_parameters()], [t.data for t in theirs]
    )


@pytest.mark.parametrize("peer", PEERS)
def test_the_same_averages_also_after_switching_in_mid_training(rig, peer):
    make, options = PEERS[peer]
    r = rig(net(), **options)
    theirs, update, values = make(r.model)
    for step in range(50):
        r.wander(1)
        update()
        agree(r, values())
        if step == 10:
            getattr(r.avg, "detach", lambda: None)()
            # These two save their settings; AveragedModel's rule is code.
            r = rig(r.model, **({"decay": 0.1} if peer.startswith(("torch", "diff")) else options))
            r.avg.load_state_dict(theirs.state_dict())
