import pytest
import torch

from opweld.benchmarks import architectures

pytestmark = pytest.mark.no_device


def rows_of(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]


@pytest.fixture(autouse=True)
def _written_out_attention_only(monkeypatch):
    monkeypatch.setattr(architectures, "ATTENTIONS", ["eager"])


def test_the_table_counts_the_sites_of_two_layers(capsys):
    assert architectures.main(["vit", "olmoe"]) == 0
    rows = rows_of(capsys.readouterr().out)
    assert ["all", "20", "20 (100.0%)", "20 (100.0%)"] in rows
    assert [row[:-1] for row in rows[-2:]] == [
        ["vit", "vision", "eager", "2 / 2 / 2", "5 / 5 / 5", ""],
        ["olmoe", "MoE decoder", "eager", "2 / 2 / 2", "9 / 9 / 9", "2 / 2 / 2"],
    ]


def test_a_wrong_rewrite_fails_the_run_and_leaves_the_count_of_sites_alone(capsys, monkeypatch):
    def wrong_rewrite(module, options):
        for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.layer_norm):
            node.update_arg(4, 0.1)
        module.recompile()
        return architectures.Report()

    monkeypatch.setattr(architectures, "rewrite", wrong_rewrite)
    assert architectures.main(["convnext", "--functionalize"]) == 1
    *_, norms, _, verdict = rows_of(capsys.readouterr().out)[-1]
    assert norms == "5 / 0 / 0"
    assert "differs by" in verdict


@pytest.mark.slow
def test_timm_and_diffusers_in_two_processes_replace_a_pages_results(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# Title\n\n{architectures.RESULTS_FOLLOW}\n| stale |\n")
    assert architectures.main(["timm/vit", "diffusers/dit", "--jobs", "2", "--page", str(page)]) == 0
    text = page.read_text()
    assert text.startswith("# Title") and "stale" not in text and " and diffusers " in text
    assert [row[:5] for row in rows_of(text)[-3:]] == [
        ["timm/vit", "vision", "sdpa", "2 / 2 / 2", "5 / 5 / 5"],
        ["timm/vit", "vision", "eager", "2 / 2 / 2", "5 / 5 / 5"],
        ["diffusers/dit", "diffusion", "sdpa", "2 / 2 / 2", "5 / 5 / 5"],
    ]


def test_another_page_is_left_alone(tmp_path, capsys):
    (page := tmp_path / "page.md").write_text("# Title\n")
    with pytest.raises(SystemExit):
        architectures.main(["vit", "--page", str(page)])
    assert "is not a page with the line" in capsys.readouterr().err and page.read_text() == "# Title\n"


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        architectures.main(["lama"])
    assert "there is no tiny 'lama'" in capsys.readouterr().err
