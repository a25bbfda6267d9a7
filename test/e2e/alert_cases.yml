# For `promtool test rules`. It reads ALERTS, so that no case repeats a rule's wording.
rule_files: [../../monitoring/alerts.yml]
tests:
  - name: a healthy server, whose governor steps aside, raises nothing
    interval: 1m
    input_series:
      - {series: 'sglang:eagle3_state{instance="a",state="stepped_aside"}', values: 1x600}
      - {series: 'sglang:eagle3_state{instance="a",state="failing"}', values: 0x100 1x2 0x500}
      - {series: 'sglang:eagle3_state{instance="a",state="plain"}', values: 0x600}
      - {series: 'sglang:eagle3_first_choice_rate{instance="a"}', values: NaN 0.5x400 0.4x200}
      - {series: 'sglang:eagle3_finding{instance="a",code="rolled-back"}', values: 0x600}
      - {series: 'sglang:eagle3_state{instance="b",state="plain"}', values: 1x600}
      - {series: 'sglang:eagle3_finding{instance="b",code="records-only"}', values: 1x600}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[10h])', eval_time: 10h, exp_samples: []}

  - name: each fault raises its alert, and the alert clears with it
    interval: 1m
    input_series:
      - {series: 'sglang:eagle3_state{instance="a",state="failing"}', values: 0x400 1x60 0x140}
      - {series: 'sglang:eagle3_state{instance="a",state="plain"}', values: 0x400 1x60 0x140}
      - {series: 'sglang:eagle3_first_choice_rate{instance="a"}', values: 0.5x399 NaN 0.2x60 0.5x140}
      - {series: 'sglang:eagle3_finding{instance="a",code="rolled-back"}', values: 0x400 1x60 0x140}
      - {series: 'sglang:eagle3_finding{instance="a",code="capture-failed"}', values: 0x400 1x60 0x140}
      - {series: 'sglang:eagle3_finding{instance="a",code="record-failed"}', values: 0x400 1x60 0x140}
    promql_expr_test:
      - expr: 'count(ALERTS{alertstate="firing"})'
        eval_time: 455m
        exp_samples: [{labels: "{}", value: 6}]
      - {expr: ALERTS, eval_time: 10h, exp_samples: []}

  - name: a replica that comes back without the plugin is missed, and another model is not
    interval: 1m
    input_series:
      - {series: 'sglang:eagle3_state{job="j",instance="a",model_name="m",state="drafting"}', values: 1x10 stale}
      - {series: 'sglang:max_total_num_tokens{job="j",instance="b",model_name="m"}', values: _x11 1x60}
      - {series: 'sglang:eagle3_state{job="j",instance="c",model_name="m",state="drafting"}', values: 1x70}
      - {series: 'sglang:max_total_num_tokens{job="j",instance="c",model_name="m"}', values: 1x70}
      - {series: 'sglang:max_total_num_tokens{job="j",instance="d",model_name="plain"}', values: 1x70}
    promql_expr_test:
      - expr: 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
        eval_time: 1h
        exp_samples: [{labels: '{alertname="Eagle3PluginMissing",instance="b"}', value: 1}]

  - name: heads differ only for a server that stays behind, and not in a rollout or between models
    interval: 1m
    input_series:
      - {series: 'sglang:eagle3_head{instance="a",model_name="m",head_id="old"}', values: 1x9 0x200}
      - {series: 'sglang:eagle3_head{instance="a",model_name="m",head_id="new"}', values: _x10 1x200}
      - {series: 'sglang:eagle3_on_trial{instance="a",model_name="m"}', values: 0x9 1x59 0x140}
      # It follows three minutes after an hour's trial, and later restarts with the old head.
      - {series: 'sglang:eagle3_head{instance="b",model_name="m",head_id="old"}', values: 1x72 0x46 1x39 0x50}
      - {series: 'sglang:eagle3_head{instance="b",model_name="m",head_id="new"}', values: 0x72 1x46 0x39 1x50}
      - {series: 'sglang:eagle3_head{instance="c",model_name="other",head_id="third"}', values: 1x210}
      - {series: 'sglang:eagle3_head{instance="d",model_name="other",head_id="unknown"}', values: 1x210}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 2h, exp_samples: []}
      - expr: 'count by (alertname, model_name) (ALERTS{alertstate="firing"})'
        eval_time: 150m
        exp_samples: [{labels: '{alertname="Eagle3HeadsDiffer",model_name="m"}', value: 1}]
      - {expr: ALERTS, eval_time: 3h, exp_samples: []}
