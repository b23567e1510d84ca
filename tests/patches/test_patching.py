"""Applying entries to a made-up library, from users that overlap, and to one that lacks them."""

import itertools
import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from spark_tf_runner import ConfigError
from spark_tf_runner._patches import Patches, availability, environment
from spark_tf_runner._patches.entries import Entry, Feature, IfMissing, Use, Versions

pytestmark = pytest.mark.fast
ORDERS = list(itertools.permutations("abc"))
VARIABLE = "SPARK_TF_RUNNER_TEST_VARIABLE"
WARNS = Feature(IfMissing.WARN, "it is slow", "Or wait.")
REFUSES = Feature(IfMissing.REFUSE, "it cannot train")


def entry(*paths, feature=WARNS, **options):
    return Entry([f"tensorflow:{path}" for path in paths], "A reason.", feature, **options)


def adding(mark):
    return lambda original, *args: original(*args) + mark


@pytest.fixture
def library(monkeypatch):
    """A module in TensorFlow's place, in which `Child` inherits `name` from `Base`."""

    class Base:
        def name(self):
            return "-"

    module = types.ModuleType("tensorflow")
    vars(module).update(__version__="2.99.1", Base=Base, Child=type("Child", (Base,), {}))
    monkeypatch.setitem(sys.modules, "tensorflow", module)
    return module


@pytest.fixture
def warnings():
    told = []
    with availability.warnings_to(told.append):
        yield told


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def in_threads(work, count=6):
    start = threading.Barrier(count)

    def repeat(mark):
        start.wait()
        for _ in range(200):
            work(mark)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(repeat, map(str, range(count))))


def test_a_patch_of_an_inherited_method_does_not_hide_a_later_one_of_the_base_class(library):
    with Patches() as patches:
        patches.wrap(entry("Child.name"), adding("child"))
        patches.wrap(entry("Base.name"), adding("base"))
        assert library.Child().name() == "-basechild"


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("owner", ["Base", "Child"])
def test_wrappers_can_be_taken_back_in_any_order(library, owner, order):
    before = dict(vars(getattr(library, owner)))
    users = {mark: Patches() for mark in "abc"}
    for mark, patches in users.items():
        patches.wrap(entry(f"{owner}.name"), adding(mark))
    for mark in order:
        assert library.Child().name() == "-" + "".join(users)
        users.pop(mark).close()
    assert dict(vars(getattr(library, owner))) == before


@pytest.mark.parametrize("order", ORDERS)
def test_the_latest_open_block_decides_a_variable(order):
    users = {mark: Patches() for mark in "abc"}
    for mark, stack in users.items():
        stack.enter_context(environment({VARIABLE: mark}))
    for mark in order:
        assert os.environ[VARIABLE] == max(users)
        users.pop(mark).close()
    assert VARIABLE not in os.environ


def test_a_variable_that_was_unset_for_a_block_comes_back(monkeypatch):
    monkeypatch.setenv(VARIABLE, "before")
    with environment({VARIABLE: None}):
        assert VARIABLE not in os.environ
    assert os.environ[VARIABLE] == "before"


def test_threads_keep_their_own_wrapper_and_leave_none_behind(library, frequent_switches):
    def work(mark):
        with Patches() as patches:
            patches.wrap(entry("Child.name"), adding(mark))
            assert library.Child().name().count(mark) == 1

    in_threads(work)
    assert "name" not in vars(library.Child)


def test_threads_leave_no_variable_behind(frequent_switches):
    def work(mark):
        with environment({VARIABLE: mark}):
            assert VARIABLE in os.environ

    in_threads(work)
    assert VARIABLE not in os.environ


def test_patches_on_one_instance_can_be_taken_back_out_of_order(library):
    instance, first, second = library.Base(), Patches(), Patches()
    first.set_on(instance, entry("Base.name", use=Use.PATCH_INSTANCE), 1)
    second.set_on(instance, entry("Base.name", use=Use.PATCH_INSTANCE), 2)
    first.close()
    assert instance.name == 2
    second.close()
    assert vars(instance) == {}


def test_an_inherited_method_can_be_patched_where_it_is_defined(library):
    with Patches() as patches:
        patches.wrap(entry("Child.name", "Base.name", use=Use.PATCH_WHERE_DEFINED), adding("a"))
        assert (library.Base().name(), library.Child().name()) == ("-a", "-a")


@pytest.mark.parametrize("closed", [False, True])
def test_a_module_that_is_imported_later_is_patched_only_while_open(closed, tmp_path, monkeypatch):
    name, seen = f"imported_later_{closed}", []
    (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with Patches() as patches:
        patches.when_imported(name, seen.append)
        if closed:
            patches.close()
        module = __import__(name)
    del sys.modules[name]
    assert seen == ([] if closed else [module])


def test_a_lost_feature_gives_one_warning_with_the_target_version_and_cure(library, warnings):
    with Patches() as patches:
        patches.wrap(entry("Base.gone", "Base.name"), adding("a"))
        patches.wrap(entry("Gone.name"), adding("b"))
        assert library.Base().name() == "-a"
    (warning,) = warnings
    assert warning.startswith("TensorFlow 2.99.1 has no tensorflow.Base.gone, so it is slow. ")
    assert "Install 'tensorflow>=2.16,<" in warning
    assert warning.endswith("Or wait.")


def test_a_feature_that_refuses_gives_no_warning_to_runs_that_do_not_use_it(library, warnings):
    with Patches() as patches:
        patches.wrap(entry("Base.gone", feature=REFUSES), adding("a"))
    assert (warnings, hasattr(library.Base, "gone")) == ([], False)


def test_reading_a_missing_name_is_refused(library):
    with pytest.raises(ConfigError, match=r"has no tensorflow\.Gone, so it cannot train"):
        entry("Gone", feature=REFUSES, use=Use.READ).get()


def test_an_attribute_that_the_instance_lacks_is_refused(library):
    renamed = entry("Base.gone", feature=REFUSES, use=Use.PATCH_INSTANCE)
    with pytest.raises(ConfigError, match=r"has no tensorflow\.Base\.gone"):
        Patches().set_on(library.Base(), renamed, 1)


@pytest.mark.parametrize(
    ("limits", "applies"),
    [({"since": (2, 99)}, True), ({"since": (2, 100)}, False), ({"before": (2, 99)}, False)],
)
def test_an_entry_applies_only_to_its_versions(library, limits, applies):
    with Patches() as patches:
        patches.wrap(entry("Base.name", versions=Versions("tensorflow", **limits)), adding("a"))
        assert library.Base().name() == ("-a" if applies else "-")
