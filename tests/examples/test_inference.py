import json

import pytest
from huggingface_hub import hf_hub_download

from tests.examples.conftest import Guide
from tests.support import unavailable
from workers.scorer import MODEL

GUIDE = Guide("inference")
QUERY = "That is a happy person"
# What the original PyTorch model, sentence-transformers/all-MiniLM-L6-v2, gives.
SIMILARITIES = {
    "That is a very happy person": 0.9429,
    "That is a happy dog": 0.6946,
    "Today is a sunny day": 0.2569,
}


@pytest.fixture
def _downloaded():
    try:
        for file in ("tokenizer.json", "onnx/model.onnx"):
            hf_hub_download(MODEL, file)
    except OSError as error:
        unavailable(f"{MODEL} cannot be downloaded: {error}")


def by_passage(matches):
    return {match["passage"]: match["similarity"] for match in matches}


@pytest.mark.timeout(600)  # the first run downloads the model
@pytest.mark.usefixtures("_downloaded")
def test_one_load_of_the_model_scores_every_batch(terminal, hub):
    terminal.start(GUIDE.command("workers/ranking.py"))
    scorer = terminal.start(GUIDE.command("workers/scorer.py"))
    printed = json.loads(terminal.run(GUIDE.command("dtpg start")))
    assert by_passage(printed) == pytest.approx(by_passage(GUIDE.output()), abs=0.001)

    # Two batches. The last has a text past the model's limit, to which the others are padded.
    passages = [*["Invoices are due on Monday"] * 64, *SIMILARITIES, "tax " * 1000, ""]
    matches = hub.output(hub.start("RankPassages", {"query": QUERY, "passages": passages}))
    assert len(matches) == len(passages)
    best = by_passage(matches[:3])
    assert list(best) == list(SIMILARITIES)
    assert best == pytest.approx(SIMILARITIES, abs=0.001)

    # Each of these workflows has its own query, and they share the batches.
    searches = [{"query": query, "passages": [QUERY]} for query in SIMILARITIES] * 20
    states = hub.client.wait_for_many(hub.client.schedule_many("RankPassages", searches))
    similarities = [state.get_output()[0]["similarity"] for state in states]
    assert similarities == pytest.approx([*SIMILARITIES.values()] * 20, abs=0.001)

    assert hub.output(hub.start("RankPassages", {"query": QUERY, "passages": []})) == []
    assert scorer.log().count(f"Loaded {MODEL} on ") == 1


def test_a_scorer_without_its_model_exits_and_leaves_the_work(terminal, hub, tmp_path):
    terminal.start("python workers/ranking.py")
    search = hub.start("RankPassages", {"query": QUERY, "passages": ["tea"]})
    hub.waiting_for(search, "activity", "ScorePassage")

    no_model = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    scorer = terminal.start("python workers/scorer.py", **no_model)
    assert scorer.wait(30) == 1
    assert "LocalEntryNotFoundError" in scorer.log()
    assert hub.waiting_for(search, "activity", "ScorePassage").state == "pending"
