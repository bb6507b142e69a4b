"""Backbones, the paper's head and the ConvLSTM, with random weights."""

# Each backbone's name in timm and in Keras.
BACKBONES = {
    "mobilenet_v1": ("mobilenetv1_100", "MobileNet"),
    "mobilenet_v2": ("mobilenetv2_100", "MobileNetV2"),
    "efficientnet_b0": ("efficientnet_b0", "EfficientNetB0"),
    "inception_v3": ("inception_v3", "InceptionV3"),
    "resnet50": ("resnet50", "ResNet50"),
    "vgg16": ("vgg16", "VGG16"),
    "vgg19": ("vgg19", "VGG19"),
    "legacy_xception": ("legacy_xception", "Xception"),
    "resnet101": ("resnet101", "ResNet101"),
    "darknet53": ("darknet53", None),
    "nasnet_large": ("nasnetalarge", "NASNetLarge"),
}
SHAPES = ["1x224", "16x224", "16x160", "64x224"]
# The environment, the worker's module, and its options.
CONTENDERS = {
    "jaxcovid": (None, "ours", {}),
    "jaxcovid-stock": (None, "ours", {"stock": True}),
    "torch": ("torch", "pytorch", {}),
    "torch.compile": ("torch", "pytorch", {"compiled": True}),
    "keras": ("keras", "tensorflow_keras", {}),
}


def inference(session):
    _backbones(session, "inference", "")


def training(session):
    mode = session.options.batch_norm
    _backbones(
        session, "training", "" if mode == "stored" else ", batch statistics", batch_norm=mode
    )


def layers(session):
    _each_contender(session, "head", [{"case": "paper's head, training, batch 32"}])
    for steps in (1, 16):
        _each_contender(
            session, "convlstm", [{"case": f"ConvLSTM, length {steps}, training", "steps": steps}]
        )


def _backbones(session, task, suffix, **options):
    shapes = [tuple(map(int, shape.split("x"))) for shape in session.options.shapes]
    for name in session.options.backbones:
        names = dict(zip(("backbone", "timm", "keras"), (name, *BACKBONES[name]), strict=True))
        cases = [
            {
                "case": f"{name}, {batch} x {size}{suffix}",
                "batch": batch,
                "size": size,
                **names,
                **options,
            }
            for batch, size in shapes
        ]
        _each_contender(session, task, cases)


def _each_contender(session, task, cases):
    bfloat16 = session.machine["precision"] == "bfloat16"
    for contender in session.options.contenders:
        environment, module, options = CONTENDERS[contender]
        own = [case | options | {"bfloat16": bfloat16} for case in cases]
        if contender != "keras" or cases[0].get("keras", True):
            session.measure(contender, environment, f"{module}.{task}", own)
