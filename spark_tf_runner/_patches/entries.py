"""What an entry of the registry consists of, and how its targets are found in the libraries."""

from __future__ import annotations

import enum
import importlib
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spark_tf_runner.errors import ConfigError

Version = tuple[int, int]
KERAS_PACKAGES = ("keras", "tf_keras")


@dataclass(frozen=True)
class Library:
    """A package that is patched, and the first and last of its versions that are supported."""

    title: str
    requirement: str
    oldest: Version
    newest: Version

    @property
    def cure(self) -> str:
        (major, minor), (last_major, last_minor) = self.oldest, self.newest
        versions = f">={major}.{minor},<{last_major}.{last_minor + 1}"
        return f"Install '{self.requirement}{versions}' on every host."


LIBRARIES = {
    "tensorflow": Library("TensorFlow", "tensorflow", (2, 16), (2, 22)),
    "keras": Library("Keras", "keras", (3, 9), (3, 16)),
    "tf_keras": Library("tf-keras", "tf-keras", (2, 16), (2, 22)),
    "pyspark": Library("pyspark", "pyspark", (3, 5), (4, 3)),
}


def installed_version(package: str) -> Version:
    """Return the major and minor version of a package, which this imports."""
    major, minor = re.findall(r"\d+", importlib.import_module(package).__version__)[:2]
    return int(major), int(minor)


@dataclass(frozen=True)
class Versions:
    """The versions of one package that an entry applies to. Other packages are not limited."""

    package: str | None = None
    since: Version = (0, 0)
    before: Version = (sys.maxsize, 0)

    def include_installed(self, package: str) -> bool:
        return package != self.package or self.since <= installed_version(package) < self.before


class IfMissing(enum.Enum):
    """What becomes of a feature when one of its entries has no target."""

    WARN = "The run goes on without the feature, after one warning."
    REFUSE = "The code that uses the feature raises ConfigError. Other runs notice nothing."


@dataclass(frozen=True, eq=False)
class Feature:
    """Something that this package does for the user, and for which it needs entries.

    Attributes:
        lost: Completes the sentence "The target is missing, so ...".
        workaround: A sentence that offers a cure other than a different version, if there is one.
    """

    if_missing: IfMissing
    lost: str
    workaround: str = ""


class Use(enum.Enum):
    """What this package does with a target."""

    PATCH = "It replaces the attribute on the module or class that the target names."
    PATCH_WHERE_DEFINED = "It replaces the attribute on the base class that defines it."
    ADD = "It sets an attribute that the class need not have."
    PATCH_INSTANCE = "It replaces the attribute on single instances of the class."
    READ = "It only uses the name, which is private."


@dataclass(frozen=True)
class Place:
    """The object on which a target was found."""

    owner: object
    name: str


@dataclass(frozen=True)
class Missing:
    """A target that the installed library does not have."""

    target: str
    feature: Feature

    def __str__(self) -> str:
        package = package_of(self.target)
        if library := LIBRARIES.get(package):
            version = getattr(sys.modules.get(package), "__version__", "as it is installed")
            lacking, cure = f"{library.title} {version}", library.cure
        else:
            lacking, cure = f"Python {platform.python_version()}", "Use an older Python."
        name, feature = self.target.replace(":", "."), self.feature
        return f"{lacking} has no {name}, so {feature.lost}. {cure} {feature.workaround}".strip()


@dataclass(frozen=True)
class Entry:
    """One patch, or one private name.

    Attributes:
        targets: Each has the form `module:attribute`, where the attribute may contain dots.
        reason: Why this package needs it, and why nothing public serves.
        versions: Outside these versions the entry is skipped in silence, so limit them only where
            the entry is known not to be needed, or the version is refused.
    """

    targets: Sequence[str]
    reason: str
    feature: Feature
    use: Use = Use.PATCH
    versions: Versions = Versions()

    def for_keras(self, package: str | None) -> Entry:
        """Leave out the targets in the other Keras, or with None in both. It stays unimported."""
        others = set(KERAS_PACKAGES) - {package}
        return replace(self, targets=[x for x in self.targets if package_of(x) not in others])

    def applicable_targets(self) -> list[str]:
        return [each for each in self.targets if self.versions.include_installed(package_of(each))]

    def resolve(self) -> tuple[list[Place], list[Missing]]:
        """Look for the targets that apply to the installed versions."""
        places: dict[tuple[int, str], Place] = {}  # Several targets may name one place.
        missing = []
        for target in self.applicable_targets():
            if (place := _find(target, self.use)) is None:
                missing.append(Missing(target, self.feature))
            else:
                places[id(place.owner), place.name] = place
        return list(places.values()), missing

    def get(self) -> Any:
        """Return the value of the only target, or raise ConfigError if it is missing."""
        (value,) = self.get_all()
        return value

    def get_all(self) -> Iterator[Any]:
        """Yield the value of each target, or raise ConfigError if it is missing."""
        for target in self.targets:
            if (place := _find(target, self.use)) is None:
                raise ConfigError(str(Missing(target, self.feature)))
            yield getattr(place.owner, place.name)


def package_of(target: str) -> str:
    return target.partition(":")[0].partition(".")[0]


def attribute_of(target: str) -> str:
    return target.partition(":")[2].rpartition(".")[2]


def _find(target: str, use: Use) -> Place | None:
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    try:
        owner: Any = importlib.import_module(module)
        for parent in parents:
            owner = getattr(owner, parent)
    except (ImportError, AttributeError):
        return None
    if use is Use.PATCH_WHERE_DEFINED:
        return next((Place(each, name) for each in owner.__mro__ if name in vars(each)), None)
    # Only an instance can show whether it has an attribute, so that is checked when there is one.
    found = use in (Use.ADD, Use.PATCH_INSTANCE) or hasattr(owner, name)
    return Place(owner, name) if found else None
