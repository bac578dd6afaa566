# Example alert rules for Prometheus. Set the times to what your work can bear.
groups:
  - name: dtpg
    rules:
      - alert: DtpgUnreadable
        expr: dtpg_up == 0 or absent(dtpg_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The dashboard is down or cannot read the hub, so no other dtpg alert can fire.

      - alert: DtpgNeverHosted
        expr: dtpg_unhosted_work_items > 0 and dtpg_ever_hosted == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker has ever hosted {{ $labels.kind }} {{ $labels.name }}. Is it misspelled?

      # The wait gives an autoscaler time to start a worker.
      - alert: DtpgNoLiveWorker
        expr: dtpg_unhosted_work_items > dtpg_limited_work_items and dtpg_ever_hosted == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No live worker can take {{ $labels.kind }} {{ $labels.name }}. Run dtpg doctor.

      - alert: DtpgFallingBehind
        expr: >-
          dtpg_oldest_pending_age_seconds > 600
          and dtpg_live_workers > 0 and dtpg_limited_work_items == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The workers of {{ $labels.kind }} {{ $labels.name }} are ten minutes behind.

      - alert: DtpgStalled
        expr: dtpg_stalled_instances > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The deployed code of {{ $labels.name }} does not match its instances' histories.

      - alert: DtpgStuck
        expr: dtpg_stuck_work_items > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Code of {{ $labels.kind }} {{ $labels.name }} holds slots and cannot be stopped.

      - alert: DtpgDeadLetters
        expr: dtpg_findings{code="dead_letters"} > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Signals, events or starts could not be delivered. Run dtpg dead-letters.

      - alert: DtpgOldSnapshot
        expr: dtpg_findings{code="old_snapshot"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An open transaction holds back vacuum. Run dtpg doctor to find it.
