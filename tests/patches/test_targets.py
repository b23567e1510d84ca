"""The installed libraries have every target that the registry lists for their versions."""

import pytest

from spark_tf_runner._patches import availability
from spark_tf_runner._patches.entries import Use

pytestmark = [pytest.mark.matrix, pytest.mark.old_keras]


def test_every_target_is_found():
    entries = availability.entries().values()
    assert [missing.target for entry in entries for missing in entry.resolve()[1]] == []


def test_instances_have_the_attributes_that_are_used_on_them():
    def instance_for(place):
        instance = place.owner()
        if place.name == "optimizer":
            instance.compile()
        return instance

    entries = [
        entry for entry in availability.entries().values() if entry.use is Use.PATCH_INSTANCE
    ]
    places = [x for entry in entries for x in entry.resolve()[0] if not hasattr(x.owner, x.name)]
    assert places
    assert [place for place in places if not hasattr(instance_for(place), place.name)] == []
