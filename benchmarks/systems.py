"""The five published systems from pretrained weights, sized for two cores, and the paper's ablation."""

from benchmarks.jobs import data_of

FOUR = ["mobilenet_v2", "resnet50", "efficientnet_b0", "inception_v3"]
# What each recipe changes: backbones whose weights are easier to come by, and fewer epochs.
CHANGES = {
    "covidconvlstm": {
        "members": {name: {"backbone": name} for name in ("vgg16", "inception_v3", "mobilenet_v2")},
        "train.epochs": 10,
    },
    "choquet-transfer": {
        "members": {name: {"backbone": name} for name in ("vgg16", "inception_v3", "resnet50")}
    },
    "instacovnet": {
        "members": {
            "resnet50": {"backbone": "resnet50", "tune": "layer4.2"},
            "inception_v3": {"backbone": "inception_v3", "tune": "Mixed_7c"},
            "mobilenet_v2": {"backbone": "mobilenet_v2", "tune": "conv_head"},
            "efficientnet_b0": {"backbone": "efficientnet_b0", "tune": "conv_head"},
            "stack": {"inputs": FOUR, "join": "scores"},
        },
        "train.epochs": 5,
    },
    "moth-flame": {"train.epochs": 5},
    "lstmcnn-ensemble": {
        "members": {
            "lstmcnn": {
                "backbone": "small_cnn",
                "tune": "all",
                "head": {"grid": 0, "readout": "lstm", "lstm": 20},
            },
            "small_cnn": {"backbone": "small_cnn", "tune": "all"},
            **{name: {"backbone": name} for name in FOUR},
            "joined": {"inputs": FOUR, "head": {"dense": [1024]}},
        },
        "fusion.members": [*FOUR, "joined"],
        "train.epochs": 8,
    },
}


INCEPTION = "--set=members={inception={backbone='inception_v3'}}"
# Each study's folds, seeds and options. All but the last are of the default recipe.
STUDIES = {
    "parts": (
        5,
        3,
        "--vary=head.convlstm=0,128",
        "--vary=head.se_ratio=0,16",
        "--vary=fusion.rule=mean,sugeno",
    ),
    "hidden-layer": (
        5,
        3,
        "--set=head.se_ratio=0",
        "--set=head.dense=[128]",
        "--vary=head.convlstm=0,128",
    ),
    "members": (5, 3, '--vary=fusion.members=["resnet50"],["efficientnet_b0"],["mobilenet_v2"],[]'),
    "inception": (3, 1, INCEPTION, "--vary=members.inception.stage=Mixed_5d,Mixed_6e,Mixed_7c"),
    "rate": (
        *(2, 1, "--recipe=covidconvlstm", INCEPTION, "--set=train.epochs=8"),
        "--vary=train.learning_rate=2e-4,2e-5",
    ),
}


def systems(session):
    for recipe, changes in CHANGES.items():
        out = str((session.options.out / "systems" / recipe).resolve())
        case = {"case": recipe, "changes": changes, "out": out} | data_of(session)
        session.measure("jaxcovid", None, "pipelines.system", [case], {})


def ablation(session):
    """Each study's tables stay in its folder. They share one cache of features."""
    cases = [
        {"case": name, "folds": folds, "seeds": seeds, "more": more, **data_of(session)}
        | {"out": str((session.options.out / "ablation" / name).resolve())}
        for name, (folds, seeds, *more) in STUDIES.items()
    ]
    session.measure("jaxcovid", None, "pipelines.study", cases, {})
