"""Text that Python itself ships: standard-library source and the language reference."""

import importlib
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random

# Ordinary, commented code. argparse, fractions, heapq and textwrap are kept apart for evaluation.
_MODULES = """
    ast asyncio/base_events asyncio/streams asyncio/tasks base64 bdb calendar cmd collections/__init__
    concurrent/futures/_base configparser contextlib copy csv dataclasses difflib doctest email/message enum
    ftplib functools gzip http/client http/server imaplib inspect ipaddress json/decoder json/encoder
    logging/__init__ logging/handlers mailbox multiprocessing/pool pdb pickle plistlib pprint queue random
    sched selectors shutil smtplib socket socketserver statistics subprocess tarfile tempfile threading
    traceback typing unittest/case unittest/mock urllib/parse urllib/request uuid wave xml/etree/ElementTree
"""
_DEFINITION = re.compile(r"^(?=(?:    )?(?:def|class) )", re.MULTILINE)


def library_source(seed: int, size: int) -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    excerpts: list[str] = []
    for module in _MODULES.split():
        # Modules move between versions of Python, and some builds ship no source.
        if (path := root / f"{module}.py").is_file():
            # What precedes the first definition is mostly licences and imports.
            excerpts += _joined(_DEFINITION.split(path.read_text(encoding="utf-8"))[1:], size)
    yield from _shuffled(excerpts, seed)


def language_reference(seed: int, size: int) -> Iterator[str]:
    try:
        topics = importlib.import_module("pydoc_data.topics").topics
    except ImportError:
        return
    # The long topics contain the short ones word for word.
    paragraphs = dict.fromkeys(part + "\n\n" for name in sorted(topics) for part in topics[name].split("\n\n"))
    yield from _shuffled(_joined(paragraphs, size), seed)


def _joined(parts: Iterable[str], size: int) -> Iterator[str]:
    text = ""
    for part in parts:
        text += part
        if len(text) >= size:
            yield text.rstrip()
            text = ""


def _shuffled(excerpts: Iterable[str], seed: int) -> list[str]:
    unique = list(dict.fromkeys(excerpts))
    Random(seed).shuffle(unique)
    return unique
