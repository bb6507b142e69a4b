"""Each backbone's name, network, weights and their licence."""

from collections.abc import Mapping
from dataclasses import dataclass

import flax.linen as nn

from jaxcovid.backbones.darknet import DarkNet53
from jaxcovid.backbones.inception import InceptionV3
from jaxcovid.backbones.mobile import EfficientNetB0, MobileNetV1, MobileNetV2
from jaxcovid.backbones.modules import Converter, Modules, Parts
from jaxcovid.backbones.nasnet import NASNetLarge
from jaxcovid.backbones.plain import PlainCNN
from jaxcovid.backbones.resnet import ResNet
from jaxcovid.backbones.stages import Staged
from jaxcovid.backbones.vgg import VGG
from jaxcovid.backbones.xception import AlignedXception, Xception
from jaxcovid.errors import InputError


@dataclass(frozen=True)
class Entry:
    """A network, with the normalisation of the weights in `timm/<timm_name>` on the hub.

    Attributes:
        on_hub: False where timm has the weights elsewhere only, so that a file must be named.
    """

    module: Staged
    timm_name: str
    licence: str
    on_hub: bool = True


HALF = (0.5, 0.5, 0.5)

_BUILT_IN = {
    "vgg16": Entry(VGG(), "vgg16.tv_in1k", "BSD-3-Clause"),
    "vgg19": Entry(VGG(depths=(2, 2, 4, 4, 4)), "vgg19.tv_in1k", "BSD-3-Clause"),
    "inception_v3": Entry(InceptionV3(HALF, HALF), "inception_v3.tv_in1k", "Apache-2.0"),
    "mobilenet_v1": Entry(
        MobileNetV1(HALF, HALF), "mobilenetv1_100.ra4_e3600_r224_in1k", "Apache-2.0"
    ),
    "mobilenet_v2": Entry(MobileNetV2(), "mobilenetv2_100.ra_in1k", "Apache-2.0"),
    "efficientnet_b0": Entry(EfficientNetB0(), "efficientnet_b0.ra_in1k", "Apache-2.0"),
    "resnet50": Entry(ResNet(), "resnet50.a1_in1k", "Apache-2.0"),
    "resnet101": Entry(ResNet(depths=(3, 4, 23, 3)), "resnet101.tv_in1k", "BSD-3-Clause"),
    "xception": Entry(AlignedXception(HALF, HALF), "xception41.tf_in1k", "Apache-2.0"),
    "legacy_xception": Entry(
        Xception(HALF, HALF), "legacy_xception.tf_in1k", "Apache-2.0", on_hub=False
    ),
    "nasnet_large": Entry(NASNetLarge(HALF, HALF), "nasnetalarge.tf_in1k", "Apache-2.0"),
    "darknet53": Entry(DarkNet53(), "darknet53.c2ns_in1k", "Apache-2.0"),
    "small_cnn": Entry(PlainCNN(HALF, HALF), "", ""),
    "shallow_cnn": Entry(PlainCNN(HALF, HALF, widths=(20,), kernel=5, pool=8), "", ""),
}
REGISTRY = dict(_BUILT_IN)


def lookup(name: str) -> Entry:
    if name not in REGISTRY:
        raise InputError(f"There is no backbone {name!r}. Choose from: {', '.join(REGISTRY)}.")
    return REGISTRY[name]


def register_backbone(
    name: str,
    module: nn.Module | Mapping[str, nn.Module],
    *,
    convert: Converter | None = None,
    timm_name: str = "",
    licence: str = "",
    **normalisation: tuple[float, float, float],
) -> None:
    """Make a backbone known to recipes. Without `timm_name` or a weights file it starts at random.

    Args:
        module: A `Backbone`, any other Linen module, or such modules by stage, in order.
        convert: For those others, from a safetensors file's tensors to their variables, as
            `{"params": {stage: ...}}`. By default, names are paths such as `params/stage/kernel`.
            A lone module is the stage "module".
        normalisation: `mean` and `std` of the colours from 0 to 1. By default ImageNet's.
    """
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in backbone: choose another name")
    if not isinstance(module, Staged):
        stages = module if isinstance(module, Mapping) else {"module": module}
        module = Modules(parts=Parts(dict(stages), convert))
    REGISTRY[name] = Entry(module.clone(**normalisation), timm_name, licence)  # type: ignore[arg-type]
