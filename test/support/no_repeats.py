"""A logit processor that reads its request's output. The server imports it by this name."""

from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor


class NoRepeats(CustomLogitProcessor):
    def __call__(self, logits, settings):
        for row, each in zip(logits, settings, strict=True):
            row[list(each["__req__"].output_ids)] -= each["cost"]
        return logits
