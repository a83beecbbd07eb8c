import pytest

from runner import BadInput, import_file


@pytest.fixture
def importing(tmp_path):
    def run(text, **options):
        (tmp_path / "cluster.yaml").write_text(text)
        return import_file(tmp_path / "cluster.yaml", **options)

    return run


@pytest.fixture
def refusal(importing):
    def run(text, **options):
        with pytest.raises(BadInput) as caught:
            importing(text, **options)
        return str(caught.value)

    return run
