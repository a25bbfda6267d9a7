# Prometheus alert rules for sgl-eagle3. docs/operating.md explains them.
groups:
  - name: sgl-eagle3
    rules:
      - alert: Eagle3ServingPlain
        # Not one that was launched without a head, only to record.
        expr: |
          max by (instance, model_name) (sglang:eagle3_state{state="plain"}) == 1
            unless on (instance) sglang:eagle3_finding{code="records-only"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The server could not use its EAGLE3 head, and decodes without it.
          description: Run `sgl-eagle3 status URL` for the cause.

      # By model, since a restart may change the instance. `absent` would miss one replica of many.
      - alert: Eagle3PluginMissing
        expr: |
          (count by (job, instance, model_name) (sglang:max_total_num_tokens)
            unless on (instance) sglang:eagle3_state)
            and on (job, model_name) max_over_time(sglang:eagle3_state[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A server reports nothing on EAGLE3, though this model did within the last day.
          description: Check that its environment has sgl-eagle3, and its launch line the head.

      - alert: Eagle3HeadFailing
        expr: max by (instance, model_name) (sglang:eagle3_state{state="failing"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The head accepts next to nothing.
          description: Run `sgl-eagle3 swap URL --rollback`, or `sgl-eagle3 probe TARGET HEAD`.

      - alert: Eagle3AcceptanceDropped
        expr: |
          avg by (instance, model_name) (avg_over_time((sglang:eagle3_first_choice_rate >= 0)[30m:1m]))
            < 0.7 * avg by (instance, model_name) (avg_over_time((sglang:eagle3_first_choice_rate >= 0)[6h:5m] offset 1h))
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The head is right far less often than some hours ago.
          description: The traffic or the target has changed. Run `sgl-eagle3 learn URL --out DIR`.

      - alert: Eagle3HeadRolledBack
        expr: max by (instance, model_name) (sglang:eagle3_finding{code="rolled-back"}) == 1
        labels: {severity: info}
        annotations:
          summary: A new head did clearly worse, and the one before it serves again.
          description: Run `sgl-eagle3 status URL` for the figures.

      # A head on trial does not count, however long the trial takes.
      - alert: Eagle3HeadsDiffer
        expr: |
          count by (job, model_name) (count by (job, model_name, head_id) (
            sglang:eagle3_head{head_id!="unknown"} == 1 unless on (instance) sglang:eagle3_on_trial == 1
          )) > 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Servers of one model serve different heads.
          description: Run `sgl-eagle3 status URL ...` to see which, and `swap` or `learn --watch` to mend it.

      - alert: Eagle3RunningEager
        expr: max by (instance, model_name) (sglang:eagle3_finding{code="capture-failed"}) == 1
        for: 1m
        labels: {severity: info}
        annotations:
          summary: A graph of the draft could not be captured, so drafting is slower.
          description: Run `sgl-eagle3 status URL` for the cause.

      - alert: Eagle3RecordingFailed
        expr: max by (instance, model_name) (sglang:eagle3_finding{code="record-failed"}) == 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: Traffic is not being recorded. Serving goes on.
          description: Make the folder of --eagle3-record writable, or make room on its disk.
