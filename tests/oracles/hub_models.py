"""timm's and transformers' features for a photo, computed in a process of their own."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np

SIZE = (448, 224)  # 14 and 32 divide both sides


def compute_reference_features(photo, directory):
    from support.common import skip_or_fail
    from yolo9000.data.images import resize_image

    if not (find_spec("timm") and find_spec("transformers")):
        skip_or_fail("timm and transformers are not installed")
    np.save(directory / "pixels.npy", resize_image(photo, SIZE))
    subprocess.run([sys.executable, __file__], cwd=directory, check=True)
    return dict(np.load(directory / "features.npz"))


def _compute():
    from unittest.mock import MagicMock

    import torch
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, Dinov2Config, Dinov2Model
    from transformers.models.timm_backbone import modeling_timm_backbone

    from yolo9000 import downloads

    pixels = np.load("pixels.npy")
    normal = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    images = torch.tensor(normal, dtype=torch.float32).permute(2, 0, 1)[None]
    torch.set_grad_enabled(False)
    dino = Dinov2Model.from_pretrained(
        downloads.DINOV2.name,
        revision=downloads.DINOV2.revision,
        config=Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518),
    )
    hidden = dino(images, output_hidden_states=True)
    features = {
        "block_8": dino.layernorm(hidden.hidden_states[8]),
        "raw_10": hidden.hidden_states[10],
        "block_12": hidden.last_hidden_state,
    }

    square = torch.nn.functional.interpolate(images[..., : SIZE[1]], 196, mode="bilinear")
    features["dinov2_token"] = dino(square).pooler_output

    # timm imports torchvision for its data loaders. No build of that fits a CPU-only torch.
    for part in ("", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
        sys.modules[f"torchvision{part}"] = MagicMock()
    import timm

    for name, source in (
        ("mobilenetv4", downloads.MOBILENET),
        ("timm_resnet18.a1_in1k", downloads.RESNET18),
    ):
        model = timm.create_model(source.name.removeprefix("timm/")).eval()
        model.load_state_dict(load_file(source.fetch()))
        maps = model.forward_intermediates(images, indices=3, intermediates_only=True)
        features |= {
            f"{name}_{8 << n}": feature_map.permute(0, 2, 3, 1)
            for n, feature_map in enumerate(maps)
        }
    model = timm.create_model("convnext_tiny.fb_in22k").eval()
    model.load_state_dict(load_file(downloads.CONVNEXT.fetch()))
    maps = model.forward_features(images[..., : SIZE[1]])
    features["convnext_features"] = model.forward_head(maps, pre_logits=True)
    features["convnext_logits"] = model.forward_head(maps)

    # Without torchvision, transformers takes timm for missing.
    vars(modeling_timm_backbone).update(timm=timm, requires_backends=MagicMock())
    detr = DetrForObjectDetection.from_pretrained(
        downloads.DETR.name, revision=downloads.DETR.revision, config=DetrConfig(num_labels=91)
    )
    outputs = detr(images)
    features |= {"detr_boxes": outputs.pred_boxes, "detr_logits": outputs.logits}
    np.savez("features.npz", pixels=pixels, **features)


if __name__ == "__main__":
    _compute()
