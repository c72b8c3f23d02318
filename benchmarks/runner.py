"""Finds the suites, runs each in a fresh process, and gathers what they found."""

import os
import pkgutil
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module, metadata
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

from msgspec import Struct

from benchmarks.harness import Finding, Skipped, Table

PACKAGES = "unknot uvloop msgspec async-pykka casty dbos langgraph pykka xoscar autogen-core"


class Machine(Struct, frozen=True):
    python: str
    system: str
    processor: str
    cores: int | None
    versions: dict[str, str]


class Results(Struct, frozen=True):
    seconds: float
    tables: list[Table]
    skipped: list[Skipped]


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "suites")])]


def run_suite(name: str, quick: bool) -> Results:
    """In a fresh process, so that no suite inherits another's heap, threads or imports."""
    began = perf_counter()
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        findings = process.submit(_findings, name, quick).result()
    return Results(
        seconds=perf_counter() - began,
        tables=[each for each in findings if isinstance(each, Table)],
        skipped=[each for each in findings if isinstance(each, Skipped)],
    )


def _findings(name: str, quick: bool) -> list[Finding]:
    os.dup2(2, 1)  # what a peer prints must stay out of the JSON
    return list(import_module(f"benchmarks.suites.{name}").run(quick))


def this_machine() -> Machine:
    versions = {}
    for package in PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    python = f"{platform.python_implementation()} {platform.python_version()}"
    system = f"{platform.system()} {platform.machine()}"
    return Machine(python, system, _processor(), os.cpu_count(), versions)


def _processor() -> str:
    # On Linux, `platform.processor()` gives no model.
    with suppress(FileNotFoundError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.processor()
