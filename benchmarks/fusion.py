"""The two integrals under a lambda-measure. An item is one integral: one sample's one class."""

# Members, samples, classes.
SIZES = [
    *((members, 1_000_000, 3) for members in (2, 3, 5, 8)),
    (3, 999_983, 3),
    (16, 100_000, 3),
    (32, 30_000, 3),
    (64, 10_000, 3),
    (3, 1_000_000, 2),
    (3, 3_000, 1_000),
    (2, 1_000, 2),
    (8, 1_000, 3),
    (64, 1_000, 2),
    *((3, samples, 3) for samples in (1, 1_000, 30_000, 10_000_000)),
]
# The environment and the worker's name for each.
CONTENDERS = {
    "jaxcovid": (None, "ours"),
    "jaxcovid on NumPy arrays": (None, "ours_from_host"),
    "jaxcovid mean (the limit)": (None, "mean"),
    "Numba": ("numba", "numba"),
    "PyTorch": ("torch", "pytorch"),
    "NumPy": (None, "vectorised"),
    "pyfmtools": ("pyfmtools", "pyfmtools"),
    "Python loop": (None, "loop"),
}
BASELINES = ("product", "max", "median", "majority_vote", "gompertz")


def integrals(session):
    cases = [
        {"case": f"{integral}, {m} x {n:,} x {c:,}", "integral": integral, "shape": (m, n, c)}
        for integral in ("choquet", "sugeno")
        for m, n, c in SIZES
    ]
    for contender, (environment, name) in CONTENDERS.items():
        # pyfmtools holds a table of every subset.
        own = [c | {"by": name} for c in cases if name != "pyfmtools" or c["shape"][0] <= 8]
        session.measure(contender, environment, "fusers.integral", own)
    others = [{"case": f"{rule}, 3 x 1,000,000 x 3", "rule": rule} for rule in BASELINES]
    session.measure("jaxcovid", None, "fusers.baseline", others)
    kernels = [
        {"case": f"{kernel} kernel, {members} members", "kernel": kernel, "members": members}
        for members in (24, 32, 128, 256)
        for kernel in ("unrolled", "stacked", "by_sorting")[members > 32 :]
    ]
    session.measure("jaxcovid", None, "fusers.kernel", kernels)
    searches = [
        {"case": f"{name} search, 100,000 candidates", "integral": name}
        for name in ("choquet", "sugeno")
    ]
    session.measure("jaxcovid", None, "fusers.search", searches)
