"""The Python examples of the manual run as they stand, each page's in order."""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch.distributed as dist

DOCS = Path(__file__).resolve().parents[3] / "docs"


@pytest.fixture
def one_rank() -> Iterator[None]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("page", ["python.md", "pytorch-models.md", "compile.md", "distributed.md"])
def test_examples(page: str, capsys: pytest.CaptureFixture[str]) -> None:
    text = (DOCS / page).read_text(encoding="utf-8")

    def blocks(language: str) -> str:
        return "".join(re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL))

    assert "import mvnorm" in blocks("python")
    exec(compile(blocks("python"), page, "exec"), {})
    assert capsys.readouterr().out == blocks("text")
