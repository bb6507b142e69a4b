"""The command on the accelerator path. Within its loop, an implicit transfer is an error."""

import sys

import jax

from jaxcovid import cli
from jaxcovid.models import Target
from jaxcovid.training.loop import Loop


def guarded(loop, unwanted, run=Loop.run):
    with jax.transfer_guard("disallow"):
        return run(loop, unwanted)


if __name__ == "__main__":
    if Target.local().is_cpu:
        Target.local = lambda: Target("gpu", memory=12 << 30)
    Loop.run = guarded
    sys.exit(cli.run(sys.argv[1:]))
