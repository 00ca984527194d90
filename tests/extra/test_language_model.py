"""The language-model example against the reference loss. Needs the `lm` extra and a download."""

import math
import runpy
from pathlib import Path

import pytest
import torch
import transformers

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).with_name("ferry.txt")
EXAMPLE = Path(__file__).parents[2] / "examples" / "evaluate_language_model.py"
TINY = dict(
    vocab_size=50257,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    initializer_range=0.5,
)


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(EXAMPLE))["main"]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@torch.no_grad()
def reference(model, tokens, context):
    """The model's own loss and the accuracies of its logits, a window at a time with no padding."""
    count, loss, hits = len(tokens) - 1, 0.0, torch.zeros(5)
    for start in range(0, count, context):
        window = torch.tensor([tokens[start : start + context + 1]])
        output = model(window, labels=window)
        loss += output.loss.item() * (window.shape[1] - 1)
        hits += (output.logits[0, :-1].topk(5).indices == window[0, 1:, None]).sum(0)
    return count, loss / count, hits[0].item() / count, hits.sum().item() / count


def check(printed, model, tokenizer, context):
    count, loss, top_1, top_5 = reference(
        model, tokenizer.encode(TEXT.read_text(encoding="utf-8")), context
    )
    report = dict(line.split(": ") for line in printed.out.splitlines())
    assert int(report["tokens"]) == count
    assert float(report["loss"]) == pytest.approx(loss, rel=0, abs=1e-4)
    assert float(report["perplexity"]) == pytest.approx(math.exp(loss), rel=1e-4, abs=0.01)
    assert report["top-1 accuracy"] == f"{top_1:.2%}"
    assert report["top-5 accuracy"] == f"{top_5:.2%}"
    assert "Scoring: 100%" in printed.err


def refusal(main, capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    printed = capsys.readouterr()
    assert stop.value.code == 2
    assert not printed.out
    return printed.err


@pytest.mark.parametrize(
    ("options", "context"),
    [([], 512), (["--context", "50", "--batch-size", "4"], 50)],
    ids=["one window", "padded windows"],
)
def test_matches_the_reference(main, capsys, tokenizer, options, context):
    main([str(TEXT), *options])
    printed = capsys.readouterr()
    check(printed, transformers.AutoModelForCausalLM.from_pretrained(MODEL), tokenizer, context)


def test_a_model_with_a_bias_from_a_folder(main, capsys, tokenizer, tmp_path):
    torch.manual_seed(0)
    model = transformers.PhiForCausalLM(transformers.PhiConfig(**TINY)).eval()
    torch.nn.init.normal_(model.lm_head.bias)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    main([str(TEXT), "--model", str(tmp_path), "--context", "64"])
    check(capsys.readouterr(), model, tokenizer, 64)


def test_a_model_that_scales_its_logits_is_refused(main, capsys, tokenizer, tmp_path):
    config = transformers.GraniteConfig(**TINY, logits_scaling=8.0)
    transformers.GraniteForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert "plain linear layer" in refusal(main, capsys, TEXT, "--model", tmp_path)


def test_a_folder_without_a_model(main, capsys, tmp_path):
    assert f"cannot load the model {tmp_path}" in refusal(main, capsys, TEXT, "--model", tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"\xff\xfe", "is not UTF-8"),
        (b"The", "is too short"),
    ],
)
def test_bad_files(main, capsys, tmp_path, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    error = refusal(main, capsys, path)
    assert str(path) in error
    assert message in error


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--context", 0, "at least 1"),
        ("--batch-size", 0, "at least 1"),
        ("--context", 1025, "at most 1024"),
    ],
)
def test_bad_options(main, capsys, option, value, message):
    assert message in refusal(main, capsys, TEXT, option, value)
