"""Settings for the tests and for the examples in docstrings."""

import os
import tempfile

from hypothesis import settings

import jaxcovid

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Workers and subprocesses inherit one fresh cache, and so share compiled programs.
if "JAXCOVID_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxcovid-tests-")
    os.environ["JAXCOVID_TEST_CACHE"] = _cache.name
os.environ["JAXCOVID_CACHE"] = os.environ["JAXCOVID_TEST_CACHE"]
jaxcovid.keep_compiled_programs()
