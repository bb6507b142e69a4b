"""The programs of whole jobs, lowered for hardware that need not be there."""

import pytest

import jaxcovid
from benchmarks import hlo
from benchmarks.rehearsal import Rehearsal, train_and_predict
from jaxcovid.models import Target
from tests.helpers import TINY


# A TPU's programs differ from a GPU's only in max pooling, which `fast` has.
@pytest.mark.parametrize(
    ("name", "target"), [*((name, "gpu") for name in jaxcovid.recipes()), ("fast", "tpu")]
)
def test_each_recipe_lowers_for_cuda_and_tpu(name, target, images, own_cache):
    recipe = jaxcovid.load_recipe(name, {"train.epochs": 1})
    with Rehearsal(Target(target), platforms=("cuda", "tpu")) as rehearsal:
        train_and_predict(images, recipe, images=4)
    assert {"steps", "end_epoch"} <= {own.name for own in rehearsal.programs if own.calls}
    assert {own.exported.platforms for own in rehearsal.programs} == {("cuda", "tpu")}


@pytest.mark.parametrize(("patience", "most"), [(0, 1), (1, 5)])
def test_the_host_waits_only_to_end_a_fit_or_to_stop_it_early(patience, most, images, own_cache):
    member = {"a": {"backbone": "small_cnn", "stage": "block1"}}
    keys = {"members": member, "train.epochs": 5, "train.patience": patience}
    with Rehearsal(Target("gpu")) as rehearsal:
        train_and_predict(images, jaxcovid.load_recipe(TINY, keys))
    assert 1 <= rehearsal.waits <= min(most, rehearsal.epochs)
    assert rehearsal.epochs == 5 or patience


COMPILED = """
%picking (p: f32[100,8], i: s32[]) -> f32[1,8] {
  %p = f32[100,8]{1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %row = f32[1,8]{1,0} dynamic-slice(%p, %i, %i), dynamic_slice_sizes={1,8}
}

%body (x: f32[100,8]) -> f32[1,8] {
  %x = f32[100,8]{1,0} parameter(0)
  %n = s32[] constant(0)
  %one = f32[1,8]{1,0} fusion(%x, %n), kind=kLoop, calls=%picking
  %begun = f32[1,8]{1,0} all-reduce-start(%one), channel_id=1
  ROOT %summed = f32[1,8]{1,0} all-reduce-done(%begun)
}

ENTRY %main (a: bf16[2,3], b: bf16[3,5]) -> bf16[2,5] {
  %a = bf16[2,3]{1,0} parameter(0)
  %b = bf16[3,5]{1,0} parameter(1)
  %fixed = f32[1,8]{1,0} while(%a), body=%body, backend_config={"known_trip_count":{"n":"10"}}
  %open = f32[1,8]{1,0} while(%a), body=%body
  ROOT %c = bf16[2,5]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""


def test_counts_of_a_compiled_program():
    rounds, row, index, product = 10 + 1, 8 * 4, 4, 2 * (2 * 3 + 3 * 5 + 2 * 5)
    assert +hlo.counts(COMPILED) == {
        "launches": 2 * rounds + 1,
        "bytes": (4 * row + index) * rounds + product,
        "collectives": rounds,
        "all_reduces": rounds,
        "host_waits": 1,
        "flops": 2 * 2 * 3 * 5,
    }
