"""Fixtures for test_weights_*.py, which run tests/programs/weights.cpp."""

import json
from types import SimpleNamespace

import pytest
import torch
from weight_files import (
    PROGRAM,
)


@pytest.fixture(scope="session")
def imports(run, tmp_path_factory):
    """Imports many files in one process. A case is a file's bytes or path, or that and a dict of options."""

    def import_each(cases):
        folder = tmp_path_factory.mktemp("imports")
        paths, lines = [], []
        for i, case in enumerate(cases.values()):
            path, options = case if isinstance(case, tuple) else (case, {})
            if isinstance(path, bytes):
                (folder / f"file {i}").write_bytes(path)
                path = folder / f"file {i}"
            words = [json.dumps(str(word)) for word in (options.get("model", "net"), path, options.get("key", ""))]
            flags = options.get("strict", True), options.get("skip_mismatched", False), options.get("ema", False)
            flags += (options.get("rename", False),)
            lines.append(" ".join([*words, *(f"{flag:d}" for flag in flags)]) + "\n")
            paths.append(path)
        (folder / "list").write_text("".join(lines))
        reports = run(PROGRAM, "import", folder / "list").stdout.split("=====\n")[:-1]
        return {
            name: SimpleNamespace(path=path, report=report, state=torch.load(folder / f"list.{i}", weights_only=True))
            for i, (name, path, report) in enumerate(zip(cases, paths, reports, strict=True))
        }

    return import_each


@pytest.fixture(scope="session")
def exported_net(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "net.pt"
    run(PROGRAM, "export", "net", path)
    return path


@pytest.fixture(scope="session")
def initial(exported_net):
    """Net's weights before an import."""
    return torch.load(exported_net, weights_only=True)
