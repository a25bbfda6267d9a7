"""A prompt with an image, for a head that is narrower than its vision target."""

import base64
import dataclasses
import io

import pytest
import torch
import transformers
from PIL import Image

from sgl_eagle3.checkpoint import required_tensors
from sgl_eagle3.checkpoint.export import write_head
from sgl_eagle3.testing.models import HIDDEN, SIZES, VOCAB
from support import eagle, tiny
from support.eagle import EAGER, flags

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
TOKENS = VOCAB + 64


class VisionTarget:
    def __init__(self, folder):
        torch.manual_seed(0)
        rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
        text = {"num_hidden_layers": tiny.LAYERS, "vocab_size": TOKENS, "rope_parameters": rope}
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        names = ("vision_start", "image", "vision_end", "video")
        config = transformers.Qwen2_5_VLConfig(
            text_config=SIZES | text | {"max_position_embeddings": tiny.CONTEXT},
            vision_config=vision | {"out_hidden_size": HIDDEN, "fullatt_block_indexes": [0]},
            **{f"{name}_token_id": VOCAB + i for i, name in enumerate(names)},
        )
        self.model = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
        tokenizer = tiny.byte_tokenizer()
        tokenizer.add_tokens(MARKS, special_tokens=True)
        tokenizer.pad_token = MARKS[-1]
        self.processor = transformers.Qwen2_5_VLProcessor(
            transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
        )
        self.folder = folder
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)


def write_narrow_head(folder):
    plan = dataclasses.replace(
        tiny.PLAN,
        hidden_size=48,
        embedding="head",
        vocab_size=TOKENS,
        draft_vocab_size=TOKENS,
        token_map="none",
    )
    write_head(plan, {n: 0.1 * torch.randn(s) for n, s in required_tensors(plan).items()}, folder)
    return folder


def ask_about_an_image(server, target):
    """The server's tokens, and transformers'."""
    image, file = Image.effect_mandelbrot((56, 56), (-2, -1, 1, 1), 20).convert("RGB"), io.BytesIO()
    image.save(file, "PNG")
    text = f"What is {''.join(MARKS[:3])}?"
    answer = server.generate(
        text=text,
        image_data=f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        sampling_params={"temperature": 0, "max_new_tokens": 8, "ignore_eos": True},
    )
    inputs = target.processor(text=[text], images=[image], return_tensors="pt")
    expected = target.model.generate(**inputs, max_new_tokens=8, do_sample=False)
    return answer["output_ids"], expected[0, -8:].tolist()


@pytest.mark.both_versions
def test_the_first_image_is_answered(launch, tmp_path):
    target, head = VisionTarget(tmp_path / "target"), write_narrow_head(tmp_path / "head")
    with launch(*flags(target, head, graphs=EAGER), "--skip-server-warmup") as server:
        assert "image-embeddings" in eagle.codes(server)
        tokens, expected = ask_about_an_image(server, target)
        assert tokens == expected
        assert eagle.status(server)["mode"] == "eager"
