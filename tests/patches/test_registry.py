"""A run changes other libraries only where the registry says so, and takes that back."""

import sys
from pathlib import Path

import pytest

import spark_tf_runner
from spark_tf_runner import MirroredStrategyRunner
from spark_tf_runner._patches import availability
from tests.keras import small_models

PACKAGE = str(Path(spark_tf_runner.__file__).parent)
ENTRIES = availability.entries()


def is_ours(value):
    parts = (value.fget, value.fset) if type(value) is property else (value,)
    functions = [each for each in parts if type(each) is type(is_ours)]
    return any(each.__code__.co_filename.startswith(PACKAGE) for each in functions)


def our_code_in_other_libraries():
    """This package's functions, by the names under which other modules and classes hold them."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("spark_tf_runner", "tests", "__mp_main__", "__main__"):
            members = dict(getattr(module, "__dict__", {}))
            for key, kind in list(members.items()):
                if issubclass(type(kind), type) and kind.__module__ == name:
                    members.update({f"{key}.{x}": y for x, y in vars(kind).items()})
            found.update({f"{name}:{x}": y for x, y in members.items() if is_ours(y)})
    return found


def patches_by_kind():
    """The names of the patches that the registry lists, and of those that it does not."""
    places = [x for each in ENTRIES.values() for x in each.for_keras("keras").resolve()[0]]
    listed = {id(vars(place.owner).get(place.name)) for place in places}
    found = our_code_in_other_libraries()
    known = {name for name, value in found.items() if id(value) in listed}
    return known, set(found) - known


def train():
    small_models.tally(9).fit(*small_models.numbered(0, 9), batch_size=4, verbose=0)


@pytest.fixture(scope="module")
def in_a_worker():
    def look():
        import logging

        train()
        as_it_is = patches_by_kind()
        logging.getLevelName = spark_tf_runner.get_context
        return as_it_is, patches_by_kind()

    return MirroredStrategyRunner(2, local_mode=True).run(look)


def test_a_worker_has_no_patch_but_those_of_the_registry(in_a_worker):
    (listed, others), _ = in_a_worker
    assert any(name.endswith("Trainer.fit") for name in listed)
    assert others == set()


def test_a_patch_past_the_registry_would_be_found(in_a_worker):
    _, (_, others) = in_a_worker
    assert others == {"logging:getLevelName"}


def test_a_run_in_the_callers_process_takes_its_patches_back():
    small_models.load()
    before = set(our_code_in_other_libraries())

    def look():
        train()
        return set(our_code_in_other_libraries())

    assert MirroredStrategyRunner(1, local_mode=True).run(look) > before
    assert set(our_code_in_other_libraries()) == before
