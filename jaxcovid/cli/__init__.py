"""The `jaxcovid` command: arguments and printing, nothing else."""

import contextlib
import gc
import io
import os
import sys
from collections.abc import Sequence

from jaxcovid.errors import InputError

INTERRUPTED = 130


def run(arguments: Sequence[str]) -> int:
    """The exit status: 0 done, 1 some inputs failed, 2 a wrong call or unusable input."""
    from cyclopts import CycloptsError

    from jaxcovid.cli.commands import app
    from jaxcovid.runtime import termination
    from jaxcovid.runtime.progress import printable

    resumes = list(arguments[:1]) in (["train"], ["demo"], ["study"])
    try:
        with termination.heeding() if resumes else contextlib.nullcontext():
            return app(list(arguments), exit_on_error=False, print_error=False) or 0
    except termination.Terminated:
        print(termination.MESSAGE, file=sys.stderr)
        return termination.STATUS
    except CycloptsError as error:
        message = f"{error} See `jaxcovid --help`."
    except InputError as error:
        message = str(error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except KeyboardInterrupt:
        print("Interrupted." + " The same command resumes the run." * resumes, file=sys.stderr)
        return INTERRUPTED
    print(f"Error: {printable(message)}", file=sys.stderr)
    return 2


def main() -> None:
    # Importing and tracing make millions of lasting objects, which the collector would keep revisiting.
    gc.set_threshold(200_000)
    # The threads that feed the cores would otherwise wait 5 ms at a time for one that is tracing.
    sys.setswitchinterval(0.0005)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
