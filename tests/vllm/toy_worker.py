"""vLLM's workers are new interpreters. Each imports its `worker_extension_cls`, and so gets the toy format."""

import pytest

from tests.formats import toy

toy.install(pytest.MonkeyPatch())


class Extension:
    pass
