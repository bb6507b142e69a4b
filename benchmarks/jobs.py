"""Decoding, feature selection, and whole jobs from files to fused metrics."""

ROUNDS = 3


def decoding(session):
    cases = [
        {"case": "256-pixel JPEG", "side": 256, "count": 1000, "suffix": "jpg"},
        {"case": "256-pixel PNG", "side": 256, "count": 1000, "suffix": "png"},
        {"case": "2,000-pixel JPEG", "side": 2000, "count": 60, "suffix": "jpg"},
    ]
    for contender, by in (
        ("jaxcovid", "reader"),
        ("jaxcovid into the cache", "cache"),
        ("Pillow loop, default filter", "bicubic"),
        ("Pillow loop, bilinear", "bilinear"),
    ):
        session.measure(contender, None, "pipelines.decoding", [c | {"by": by} for c in cases], {})


def selection(session):
    case = {"case": "moth-flame, 20 moths x 30 iterations", "moths": 20, "iterations": 30}
    session.measure("jaxcovid", None, "moths.ours", [case])
    session.measure("NumPy + scikit-learn", None, "moths.loop", [case])


def default_job(session):
    data = data_of(session)
    # In turns, since a shared machine's speed drifts by more than the two differ.
    for number in range(2, ROUNDS + 1):
        case = {"case": f"default recipe, cold, round {number}", **data}
        session.measure("jaxcovid", None, "pipelines.command", [case], {})
        session.measure("PyTorch script", "torch", "pytorch_job.timed", [case])
    cases = [{"case": f"default recipe, {state}", **data} for state in ("cold", "warm")]
    predictions = [
        {"case": f"predict {count:,}, {state}", "predict": count, **data}
        for count in (1, 1000)
        for state in ("first", "again")
    ]
    session.measure("jaxcovid", None, "pipelines.command", cases + predictions, {})
    session.measure("PyTorch script", "torch", "pytorch_job.timed", cases)
    plain = cases[0] | {"precision": "float32"}
    session.measure("jaxcovid in float32", None, "pipelines.command", [plain], {})


def study(session):
    case = {"case": "default recipe, 5 folds x 3 seeds, cold", "folds": 5, "seeds": 3}
    session.measure("jaxcovid", None, "pipelines.study", [case | data_of(session)], {})
    session.measure("PyTorch script", "torch", "pytorch_job.timed", [case | data_of(session)])


def papers_job(session):
    case = {"case": "covidconvlstm, 50 epochs, extrapolated", "epochs": 50}
    session.measure("jaxcovid", None, "pipelines.papers_job", [case | data_of(session)], {})
    session.measure("keras", "keras", "tensorflow_keras.papers_job", [case | data_of(session)])


def copies(session):
    cases = [
        {"case": name, "count": 600, "extreme": extreme} | data_of(session)
        for name, extreme in (("crops of up to a tenth", False), ("of none or a tenth", True))
    ]
    session.measure("jaxcovid", None, "pipelines.crops", cases)


def scale(session):
    for count in (4_000, 40_000):
        session.measure(
            "jaxcovid",
            None,
            "pipelines.scale",
            [{"case": f"train on {count:,}", "count": count}],
            {},
        )
    session.measure(
        "jaxcovid",
        None,
        "pipelines.duplicates",
        [{"case": "duplicates among 85,000", "count": 85_000}],
    )
    cases = [
        {
            "case": f"bytes a step, {recipe} {member} tune={tune}",
            "recipe": recipe,
            "member": member,
            "tune": tune,
        }
        for recipe, member, tune in (
            ("fast", "resnet50", "none"),
            ("covidconvlstm", "vgg19", "none"),
            ("covidconvlstm", "vgg19", "all"),
        )
    ]
    session.measure(
        "jaxcovid",
        None,
        "ours.traffic",
        cases,
        {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
    )


def data_of(session):
    count = 30 if session.options.small else 1300
    folder = session.options.data or session.options.out / f"phantoms-{count}"
    if not folder.exists():
        from jaxcovid.data.phantoms import write_phantoms

        write_phantoms(folder, count, 256)
    return {"data": str(folder.resolve()), "pretrained": not session.options.offline}
