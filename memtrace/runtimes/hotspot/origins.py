"""Telling the application's own classes from those of the JDK and of libraries.

Nothing in a JVM records the difference, so it is judged from a class's package and from where the
class was loaded. A class counts as the application's unless something shows that it is not.
"""

import re

from memtrace.runtimes.hotspot.classes import JavaClass
from memtrace.runtimes.hotspot.heap import JavaHeap
from memtrace.runtimes.memory import BadMemory

_JDK_PACKAGES = ("java.", "javax.", "jdk.", "sun.", "com.sun.")
# Common libraries are also known by their packages, since a shaded jar hides where they came from.
_LIBRARY_PACKAGES = (
    *("kotlin.", "kotlinx.", "scala.", "clojure.", "groovy.", "org.codehaus.groovy."),
    *("org.apache.", "org.eclipse.", "org.springframework.", "org.hibernate.", "org.slf4j."),
    *("com.google.common.", "com.google.gson.", "com.google.protobuf.", "com.fasterxml."),
    *("io.netty.", "io.grpc.", "it.unimi.dsi.", "jakarta.", "org.junit.", "org.openjdk.jmh."),
)
# The folders in which build tools, distributions and application servers keep dependencies.
_LIBRARY_JAR = re.compile(
    r"/(\.m2|\.gradle|\.ivy2|[cC]oursier|usr/share/(java|maven-repo))/.*\.jar"
    r"|/(libs?|jars|dependency|dependencies)/[^/]*\.jar"
)


def is_application(name: str, location: str, launched: str) -> bool:
    """Whether a class is the application's.

    `location` is the jar or folder that it came from, and `launched` is the main class or the jar
    that the `java` command named. Either may be empty.
    """
    if name.startswith(_JDK_PACKAGES):
        return False
    if name.startswith(_LIBRARY_PACKAGES):
        # A program in one of these packages is still its own author's, if it is run from a folder.
        return location.endswith("/") and ".jar" not in location
    if launched.endswith(".jar"):
        if location.endswith("/" + launched.rpartition("/")[2]):
            return True
    elif _organisation(name) == _organisation(launched.rpartition("/")[2]):
        return True
    return not _LIBRARY_JAR.search(location)


def _organisation(name: str) -> list[str]:
    """The first two parts of a class's package, such as `com.shop`."""
    return name.split(".")[:-1][:2]


def _location(heap: JavaHeap, klass: JavaClass) -> str:
    """The path of `klass.getProtectionDomain().getCodeSource().getLocation()`, or ""."""
    value = heap.mirror(klass.address)
    for names in (("protectionDomain", "protection_domain"), ("codesource",), ("location",)):
        value = value and heap.reference(value, *names)
    value = value and heap.reference(value, "path")
    return heap.string(value) if value else ""


def is_application_class(heap: JavaHeap, klass: JavaClass, launched: str) -> bool:
    """Whether a loaded class is the application's."""
    if klass.is_hidden or klass.name.startswith(_JDK_PACKAGES):
        return False
    try:
        location = _location(heap, klass)
    except BadMemory:  # The collector moved one of the objects on the way.
        location = _location(heap, klass)
    return is_application(klass.name, location, launched)
