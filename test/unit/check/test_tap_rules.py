"""Which target layers feed the head, and the width of fc. The target has 12 layers of 32."""

import pytest

from support.checkpoints import IDS, Pair, Tensor, labels, only


def test_a_sound_head_gets_the_default_taps_and_no_finding(pair):
    report = pair.report()
    assert (report.verdict, report.findings) == ("ok", ())
    assert (report.plan.taps, report.plan.taps_from, report.plan.fc_in) == (
        (2, 6, 9),
        "default",
        96,
    )


@pytest.mark.parametrize(
    ("ids", "taps"),
    [([1, 5, 9], (2, 6, 10)), ([3, 5, 8], (4, 6, 9)), ([-1, 4, 11], (0, 5, 12)), ([4, 8, 12],) * 2],
)
def test_nested_ids_name_outputs_unless_one_is_the_layer_count(pair, ids, taps):
    pair.target["model_type"] = "gpt_oss"
    pair.config["eagle_config"] = {IDS: ids}
    report = pair.report()
    assert (report.plan.taps, report.findings) == (tuple(taps), ())


def test_the_final_boundary_is_a_repair_where_stock_drops_it(pair):
    pair.config["eagle_config"] = {IDS: [1, 5, 11]}
    only(pair.report(), "repaired[tap-final]")
    assert pair.plan().taps == (2, 6, 12)


def test_speculators_ids_name_inputs(tmp_path):
    pair = Pair.sound(tmp_path, fc_in=128)
    pair.as_speculators(**{IDS: [1, 4, 7, 10]})
    assert (pair.plan().taps, pair.plan().fc_in) == ((1, 4, 7, 10), 128)
    only(pair.report(), "repaired[dialect]")


def test_deepspec_ids_name_outputs(tmp_path):
    pair = Pair.sound(tmp_path, fc_in=160)
    pair.config |= {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [1, 3, 5, 7, 9]}
    assert (pair.plan().taps, pair.plan().dialect) == ((2, 4, 6, 8, 10), "deepspec")


def test_a_launch_that_stock_serves_keeps_its_taps(pair):
    pair.config[IDS] = [3, 5, 7]
    finding = only(pair.report(), "warning[taps-guessed]")
    assert "[3, 5, 7]" in finding.message
    assert "[2, 4, 6]" in finding.remedy
    assert pair.plan().taps == (2, 6, 9)


def test_top_level_ids_count_where_stock_cannot_load_the_head(tmp_path):
    pair = Pair.sound(tmp_path, fc_in=128)
    pair.config[IDS] = [3, 5, 7, 9]
    only(pair.report(), "repaired[fc-width]")
    assert pair.plan().taps == (3, 5, 7, 9)


def test_two_lists_that_disagree_are_called_a_guess(pair):
    pair.config |= {IDS: [3, 5, 7], "eagle_config": {IDS: [1, 5, 8]}}
    only(pair.report(), "warning[taps-guessed]")
    assert pair.plan().taps == (2, 6, 9)


def test_a_modelopt_head_without_ids_is_called_a_guess(pair):
    pair.config["eagle_config"] = {"use_last_layernorm": True}
    assert "[2, 6, 9]" in only(pair.report(), "warning[taps-guessed]").message


def test_unsorted_ids_are_fed_in_layer_order(pair):
    pair.config["eagle_config"] = {IDS: [8, 1, 5]}
    only(pair.report(), "warning[tap-order]")
    assert pair.plan().taps == (2, 6, 9)


@pytest.mark.parametrize("ids", [[1, 5, 13], [-2, 5, 8], [1, 5, 5]])
def test_impossible_ids_are_refused(pair, ids):
    pair.config["eagle_config"] = {IDS: ids}
    assert str(ids) in only(pair.report(), "error[tap-range]").message


def test_default_taps_that_collide_are_refused(pair):
    pair.target["num_hidden_layers"] = 6
    assert "[2, 3, 3]" in only(pair.report(), "error[tap-range]").message


def test_a_head_for_a_narrower_target_is_refused_with_both_widths(tmp_path):
    pair = Pair.sound(tmp_path, fc_in=48)
    assert only(pair.report(), "error[fc-width]").render() == (
        "error[fc-width]: this head was trained for another target\n"
        "  fc.weight takes 48 inputs (3 layers x 16)\n"
        "  the target gives 96 (3 layers x 32)\n"
        "  remedy: use a head trained for this target, or make one with `sgl-eagle3 train`"
    )


def test_four_unlisted_taps_are_not_invented(tmp_path):
    report = Pair.sound(tmp_path, fc_in=128).report()
    assert "4 layers x 32" in only(report, "error[tap-count]").message
    assert report.plan is None


def test_an_undeclared_target_width_is_repaired(tmp_path):
    pair = Pair.sound(tmp_path, hidden=24)
    pair.tensors["embed_tokens.weight"] = Tensor((1000, 24))
    only(pair.report(), "repaired[fc-width]")
    assert (pair.plan().hidden_size, pair.plan().target_hidden_size) == (24, 32)


def test_a_head_without_taps_takes_the_final_state(pair):
    pair.drop("fc.weight", "midlayer.hidden_norm.weight")
    pair.config["eagle_config"] = {"use_aux_hidden_state": False, "use_last_layernorm": True}
    report = pair.report()
    assert (report.plan.taps, report.plan.input_width, report.findings) == ((), 32, ())
    pair.target["hidden_size"] = 64
    assert "error[fc-width]" in labels(pair.report())


def test_taps_for_a_shallower_target_are_suspect(pair):
    pair.target["num_hidden_layers"] = 36
    pair.config["eagle_config"] = {IDS: [1, 11, 21]}
    assert (
        "24 or 25 layers; this one has 36" in only(pair.report(), "warning[other-target]").message
    )


@pytest.mark.parametrize(("name", "suspect"), [("owner/Target", False), ("owner/Other-8B", True)])
def test_a_head_that_names_another_target_is_suspect(pair, name, suspect):
    pair.as_speculators(speculators_config={"verifier": {"name_or_path": name}})
    assert ("warning[other-target]" in labels(pair.report())) is suspect


def test_a_vision_target_is_measured_by_its_text_part(pair):
    pair.target = {
        "model_type": "qwen3_vl",
        "text_config": pair.target,
        "vision_config": {"hidden_size": 8, "num_hidden_layers": 3},
    }
    only(pair.report(), "warning[vision-target]")
    assert pair.plan(gpus=("9.0",)).attention_backend is None
    assert (pair.plan().fc_in, pair.plan().taps) == (96, (2, 6, 9))
