"""lerobot's checkpoint functions on a tiny ACT policy, called as its training script calls them."""

import sys
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path

import torch


def hide_transformers():
    """Policies that this run does not use fail to import beside transformers 5."""
    sys.modules["transformers"] = None


def write(folder):
    hide_transformers()
    from lerobot.configs.default import DatasetConfig
    from lerobot.configs.train import TrainPipelineConfig
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.policies.act.processor_act import make_act_pre_post_processors
    from lerobot.utils import train_utils

    inputs = {
        "observation.state": PolicyFeature(FeatureType.STATE, (2,)),
        "observation.environment_state": PolicyFeature(FeatureType.ENV, (2,)),
    }
    config = ACTConfig(
        input_features=inputs,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        chunk_size=2,
        n_action_steps=2,
        dim_model=4,
        n_heads=1,
        dim_feedforward=4,
        n_encoder_layers=1,
        latent_dim=2,
        use_vae=False,
        pretrained_backbone_weights=None,
        optimizer_lr=0.05,
        device="cpu",
        push_to_hub=False,
    )
    policy = ACTPolicy(config)
    stats = {name: {"mean": torch.zeros(2), "std": torch.ones(2)} for name in [*inputs, "action"]}
    processors = make_act_pre_post_processors(config, stats)
    run = TrainPipelineConfig(
        DatasetConfig("none/tiny"), policy=config, output_dir=Path("outputs/tiny"), steps=12
    )
    run.optimizer = config.get_optimizer_preset()
    optimizer = run.optimizer.build(policy.get_optim_params())
    saves = []
    for step in range(1, run.steps + 1):
        batch = {name: torch.randn(4, 2) for name in inputs}
        batch |= {"action": torch.ones(4, 2, 2), "action_is_pad": torch.zeros(4, 2).bool()}
        optimizer.zero_grad()
        policy(batch)[0].backward()
        optimizer.step()
        if step % 4 == 0:
            path = train_utils.get_step_checkpoint_dir(folder, run.steps, step)
            train_utils.save_checkpoint(path, step, run, policy, optimizer, None, *processors)
            train_utils.update_last_checkpoint(path)
            saves.append((path.relative_to(folder), step, None, deepcopy(policy.state_dict())))
    return {"version": version("lerobot")}, saves


def load(path):
    """Takes a step's folder or the pretrained_model folder in it."""
    hide_transformers()
    from lerobot.policies.act.modeling_act import ACTPolicy

    inner = path / "pretrained_model"
    return ACTPolicy.from_pretrained(inner if inner.is_dir() else path).state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
