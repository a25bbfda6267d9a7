import pytest

from sgl_eagle3.cli.main import main
from support import tiny


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    return tiny.Target(tmp_path_factory.mktemp("target"))


@pytest.fixture
def command(target, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("".join(f"question {number}\n" for number in range(40)))

    def words(out, *options, model=target.folder):
        sizes = ["--max-new-tokens=16", "--epochs=2"]
        return list(
            map(str, ["train", model, "--prompts", prompts, "--out", out, *sizes, *options])
        )

    return words


@pytest.fixture
def train(command):
    return lambda *words, **model: main(command(*words, **model))
