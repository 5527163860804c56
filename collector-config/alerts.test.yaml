# For `promtool test rules`.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: the very first failure counts, and success does not
    interval: 1m
    input_series:
      - series: spanseal_authorize_duration_seconds_count{job="a", error_type="PolicyError"}
        values: _x10 1x20
      - series: spanseal_authorize_duration_seconds_count{job="a"}
        values: 0+50x30
    alert_rule_test:
      - {eval_time: 9m, alertname: SpansealCannotAuthorize}
      - eval_time: 11m
        alertname: SpansealCannotAuthorize
        exp_alerts:
          - exp_labels: {severity: critical, job: a, error_type: PolicyError}
            exp_annotations: {summary: "Tool calls fail with PolicyError, and do not run."}
      - {eval_time: 17m, alertname: SpansealCannotAuthorize}

  - name: an outage, but not a moment's lost connection
    interval: 1m
    input_series:
      - series: spanseal_commit_duration_seconds_count{job="a", error_type="Interrupted"}
        values: _x2 9x17 10+100x20
    alert_rule_test:
      - {eval_time: 8m, alertname: SpansealLedgerFailing}
      - eval_time: 28m
        alertname: SpansealLedgerFailing
        exp_alerts:
          - exp_labels: {severity: critical, job: a}
            exp_annotations: {summary: "Writes to the ledger have been failing for over a minute."}

  - name: one ungoverned call, but not an old one after a gap in scraping
    interval: 1m
    input_series:
      - series: spanseal_calls_total{loopgrid_workspace_id="eu", gen_ai_tool_name="shell", spanseal_status="ungoverned"}
        values: 3x10 _x15 3x10 4x10
    alert_rule_test:
      - {eval_time: 27m, alertname: SpansealUngovernedCalls}
      - eval_time: 38m
        alertname: SpansealUngovernedCalls
        exp_alerts:
          - exp_labels: {severity: critical, loopgrid_workspace_id: eu, gen_ai_tool_name: shell}
            exp_annotations: {summary: "A tool ran without passing the gate."}

  - name: denials add up over workers and a restart, and a trickle is quiet
    interval: 1m
    input_series:
      - series: spanseal_verdicts_total{loopgrid_workspace_id="eu", gen_ai_tool_name="refund", spanseal_rule_id="cap", loopgrid_verdict="blocked", instance="1"}
        values: 0+1x10 4+2x5 14x20
      - series: spanseal_verdicts_total{loopgrid_workspace_id="eu", gen_ai_tool_name="refund", spanseal_rule_id="cap", loopgrid_verdict="blocked", instance="2"}
        values: _x11 5x25
      - series: spanseal_verdicts_total{loopgrid_workspace_id="eu", gen_ai_tool_name="refund", spanseal_rule_id="small", loopgrid_verdict="auto_allowed", instance="1"}
        values: 0+100x35
    alert_rule_test:
      - {eval_time: 10m, alertname: SpansealManyDenials}
      - eval_time: 14m
        alertname: SpansealManyDenials
        exp_alerts:
          - exp_labels: {severity: warning, loopgrid_workspace_id: eu, gen_ai_tool_name: refund, spanseal_rule_id: cap}
            exp_annotations: {summary: "One rule denied one tool more than ten times in five minutes."}
      - {eval_time: 25m, alertname: SpansealManyDenials}

  - name: a changed call, but not an expiry
    interval: 1m
    input_series:
      - series: spanseal_incidents_total{loopgrid_workspace_id="eu", spanseal_incident="call_changed"}
        values: _x10 1x10
      - series: spanseal_incidents_total{loopgrid_workspace_id="eu", spanseal_incident="expired"}
        values: 0+1x20
    alert_rule_test:
      - {eval_time: 9m, alertname: SpansealApprovalMisused}
      - eval_time: 11m
        alertname: SpansealApprovalMisused
        exp_alerts:
          - exp_labels: {severity: warning, loopgrid_workspace_id: eu, spanseal_incident: call_changed}
            exp_annotations: {summary: "A decision was presented for another call, or a second time. The gate refused it."}

  - name: a call that could not wait, but not one that was rejected
    interval: 1m
    input_series:
      - series: spanseal_incidents_total{job="a", loopgrid_workspace_id="eu", spanseal_incident="nobody_to_ask"}
        values: _x10 1x10
      - series: spanseal_incidents_total{job="a", loopgrid_workspace_id="eu", spanseal_incident="rejected"}
        values: 0+1x20
    alert_rule_test:
      - {eval_time: 9m, alertname: SpansealNobodyToAsk}
      - eval_time: 11m
        alertname: SpansealNobodyToAsk
        exp_alerts:
          - exp_labels: {severity: warning, job: a, loopgrid_workspace_id: eu}
            exp_annotations:
              summary: Calls that need an approval are refused, because the application cannot wait for one.

  - name: a tenth of the calls become slow
    interval: 1m
    input_series:
      - series: spanseal_authorize_duration_seconds_bucket{job="a", le="1"}
        values: 0+100x20 2090+90x20
      - series: spanseal_authorize_duration_seconds_bucket{job="a", le="2.5"}
        values: 0+100x41
      - series: spanseal_authorize_duration_seconds_bucket{job="a", le="+Inf"}
        values: 0+100x41
    alert_rule_test:
      - {eval_time: 25m, alertname: SpansealSlow}
      - eval_time: 35m
        alertname: SpansealSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations: {summary: "More than one call in a hundred takes over a second to authorize."}

  - name: a long queue, but not a burst
    interval: 1m
    input_series:
      - series: spanseal_queue_size{job="a", instance="1"}
        values: 0 3000 3000 0x5 2000x10
    alert_rule_test:
      - {eval_time: 2m, alertname: SpansealQueueLong}
      - eval_time: 15m
        alertname: SpansealQueueLong
        exp_alerts:
          - exp_labels: {severity: warning, job: a, instance: 1}
            exp_annotations: {summary: "Writes are piling up in a worker."}

  - name: a policy that stays broken
    interval: 1m
    input_series:
      - series: spanseal_policy_stale_files{job="a", loopgrid_workspace_id="eu"}
        values: 0 1x10 0x5
    alert_rule_test:
      - {eval_time: 3m, alertname: SpansealPolicyStale}
      - eval_time: 7m
        alertname: SpansealPolicyStale
        exp_alerts:
          - exp_labels: {severity: warning, job: a, loopgrid_workspace_id: eu}
            exp_annotations: {summary: "A changed policy file does not load, so the earlier one is still in force."}
      - {eval_time: 13m, alertname: SpansealPolicyStale}

  - name: two workers that see one waiting call
    interval: 1m
    input_series:
      - series: spanseal_approvals_oldest_age_seconds{loopgrid_workspace_id="eu", instance="1"}
        values: 0+60x70
      - series: spanseal_approvals_oldest_age_seconds{loopgrid_workspace_id="eu", instance="2"}
        values: 0+60x70
    alert_rule_test:
      - {eval_time: 59m, alertname: SpansealApprovalWaiting}
      - eval_time: 62m
        alertname: SpansealApprovalWaiting
        exp_alerts:
          - exp_labels: {severity: warning, loopgrid_workspace_id: eu}
            exp_annotations: {summary: "A call has waited over an hour for a reviewer."}

  - name: a forgotten halt
    interval: 1m
    input_series:
      - series: spanseal_halts_active{loopgrid_workspace_id="eu"}
        values: 1x250
    alert_rule_test:
      - {eval_time: 3h, alertname: SpansealHaltLasting}
      - eval_time: 245m
        alertname: SpansealHaltLasting
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Calls have been halted for four hours."}

  - name: a backlog that does not drain
    interval: 1m
    input_series:
      - series: spanseal_core_backlog{loopgrid_workspace_id="eu"}
        values: 5x20 200+50x20
    alert_rule_test:
      - {eval_time: 30m, alertname: SpansealCoreBacklog}
      - eval_time: 38m
        alertname: SpansealCoreBacklog
        exp_alerts:
          - exp_labels: {severity: warning, loopgrid_workspace_id: eu}
            exp_annotations: {summary: "LoopGrid Core is missing events."}

  - name: the metrics stop
    interval: 1m
    input_series:
      - series: spanseal_queue_size{job="a"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 25m, alertname: SpansealSilent}
      - eval_time: 40m
        alertname: SpansealSilent
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No bridge reports metrics, so no other alert of spanseal can fire."}
