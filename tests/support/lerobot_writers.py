"""Tiny random checkpoints, made and run by LeRobot itself."""

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors

from tests.support.helpers import seeded

CAMERA = "observation.images.front"
TINY = {
    "act": {
        "chunk_size": 6,
        "n_action_steps": 4,
        "dim_model": 32,
        "n_heads": 2,
        "dim_feedforward": 32,
        "n_encoder_layers": 1,
        "use_vae": False,
    },
    "diffusion": {
        "horizon": 8,
        "n_action_steps": 3,
        "down_dims": (16, 32),
        "diffusion_step_embed_dim": 16,
        "num_inference_steps": 2,
    },
}


def save_checkpoint(folder, kind="act", size=(32, 48), state=64, action=40, **settings):
    """Returns the model and its two processors, as they were before saving."""
    inputs = {CAMERA: (FeatureType.VISUAL, (3, *size)), "observation.state": (FeatureType.STATE, (state,))}
    config = make_policy_config(
        kind,
        input_features={key: PolicyFeature(*feature) for key, feature in inputs.items()},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (action,))},
        device="cpu",
        pretrained_backbone_weights=None,
        **TINY[kind] | settings,
    )
    stats = {
        key: {
            name: torch.full(shape, value) for name, value in {"mean": 0.4, "std": 0.2, "min": -2.0, "max": 3.0}.items()
        }
        for key, shape in {CAMERA: (3, 1, 1), "observation.state": (state,), "action": (action,)}.items()
    }
    parts = (
        seeded(lambda: get_policy_class(kind)(config)).eval(),
        *make_pre_post_processors(config, dataset_stats=stats),
    )
    # As a real run leaves them.
    config.pretrained_backbone_weights, config.device = "ResNet18_Weights.IMAGENET1K_V1", "cuda"
    for part in parts:
        part.save_pretrained(folder)
    config.device = "cpu"
    return parts


def select_action(parts, image, state):
    """One step of one env, as LeRobot's own evaluation takes it. `image` is float [3, height, width]."""
    model, preprocess, postprocess = parts
    with torch.no_grad():
        return postprocess(model.select_action(preprocess({CAMERA: image, "observation.state": state, "task": "x"})))[0]
