# Prometheus rules. docs/on-call.md says what to do about each alert. The thresholds are a start: set your own.
# After a change, run: promtool test rules alerts.test.yaml
groups:
  - name: spanseal
    rules:
      # A series first appears with the calls that made it, and `increase` alone would miss those.
      - record: spanseal:verdicts:new5m
        expr: >-
          (spanseal_verdicts_total unless last_over_time(spanseal_verdicts_total[1h] offset 5m))
          or increase(spanseal_verdicts_total[5m])
      - record: spanseal:calls:new5m
        expr: >-
          (spanseal_calls_total unless last_over_time(spanseal_calls_total[1h] offset 5m))
          or increase(spanseal_calls_total[5m])
      - record: spanseal:incidents:new5m
        expr: >-
          (spanseal_incidents_total unless last_over_time(spanseal_incidents_total[1h] offset 5m))
          or increase(spanseal_incidents_total[5m])
      - record: spanseal:authorize_errors:new5m
        expr: >-
          (spanseal_authorize_duration_seconds_count{error_type!=""}
          unless last_over_time(spanseal_authorize_duration_seconds_count{error_type!=""}[1h] offset 5m))
          or increase(spanseal_authorize_duration_seconds_count{error_type!=""}[5m])
      - record: spanseal:commit_errors:new5m
        expr: >-
          (spanseal_commit_duration_seconds_count{error_type!=""}
          unless last_over_time(spanseal_commit_duration_seconds_count{error_type!=""}[1h] offset 5m))
          or increase(spanseal_commit_duration_seconds_count{error_type!=""}[5m])

      - alert: SpansealCannotAuthorize
        expr: sum by (job, error_type) (spanseal:authorize_errors:new5m) > 0
        labels: {severity: critical}
        annotations:
          summary: Tool calls fail with {{ $labels.error_type }}, and do not run.

      - alert: SpansealLedgerFailing
        expr: sum by (job) (spanseal:commit_errors:new5m) > 0
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: Writes to the ledger have been failing for over a minute.

      - alert: SpansealUngovernedCalls
        expr: >-
          sum by (loopgrid_workspace_id, gen_ai_tool_name)
          (spanseal:calls:new5m{spanseal_status="ungoverned"}) > 0
        labels: {severity: critical}
        annotations:
          summary: A tool ran without passing the gate.

      - alert: SpansealManyDenials
        expr: >-
          sum by (loopgrid_workspace_id, gen_ai_tool_name, spanseal_rule_id)
          (spanseal:verdicts:new5m{loopgrid_verdict="blocked"}) > 10
        labels: {severity: warning}
        annotations:
          summary: One rule denied one tool more than ten times in five minutes.

      - alert: SpansealApprovalMisused
        expr: >-
          sum by (loopgrid_workspace_id, spanseal_incident)
          (spanseal:incidents:new5m{spanseal_incident=~".+_changed|already_used"}) > 0
        labels: {severity: warning}
        annotations:
          summary: A decision was presented for another call, or a second time. The gate refused it.

      - alert: SpansealNobodyToAsk
        expr: sum by (job, loopgrid_workspace_id) (spanseal:incidents:new5m{spanseal_incident="nobody_to_ask"}) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls that need an approval are refused, because the application cannot wait for one.

      - alert: SpansealSlow
        expr: >-
          histogram_quantile(0.99, sum by (job, le) (rate(spanseal_authorize_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than one call in a hundred takes over a second to authorize.

      - alert: SpansealQueueLong
        expr: max by (job, instance) (spanseal_queue_size) > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Writes are piling up in a worker.

      - alert: SpansealPolicyStale
        expr: max by (job, loopgrid_workspace_id) (spanseal_policy_stale_files) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A changed policy file does not load, so the earlier one is still in force.

      - alert: SpansealApprovalWaiting
        expr: max by (loopgrid_workspace_id) (spanseal_approvals_oldest_age_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: A call has waited over an hour for a reviewer.

      - alert: SpansealHaltLasting
        expr: max(spanseal_halts_active) > 0
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: Calls have been halted for four hours.

      - alert: SpansealCoreBacklog
        expr: max by (loopgrid_workspace_id) (spanseal_core_backlog) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: LoopGrid Core is missing events.

      - alert: SpansealSilent
        expr: absent(spanseal_queue_size)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No bridge reports metrics, so no other alert of spanseal can fire.
