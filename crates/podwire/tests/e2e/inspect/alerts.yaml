# Each alert is quiet for nine minutes of health, and fires during the fault that follows.
rule_files: [../../../../../deploy/helm/podwire/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'podwire_agent_broken_paths{node="a"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: PodwirePeerUnreachable, eval_time: 9m, exp_alerts: []}
      - alertname: PodwirePeerUnreachable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations:
              summary: Pods of this node do not reach those of another.
              runbook_url: docs/monitoring.md#podwirepeerunreachable
  - interval: 1m
    input_series:
      - {series: 'podwire_agent_problem{reason="APIServerLost",node="a"}', values: _x10 1x30}
    alert_rule_test:
      - {alertname: PodwireAPIServerLost, eval_time: 9m, exp_alerts: []}
      - alertname: PodwireAPIServerLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: critical, reason: APIServerLost}
            exp_annotations:
              summary: The agent has lost the API server.
              runbook_url: docs/monitoring.md#podwireapiserverlost
  - interval: 1m
    input_series:
      - {series: 'podwire_agent_range_used_addresses{node="a"}', values: 220x9 240x30}
      - {series: 'podwire_agent_range_addresses{node="a"}', values: 253x40}
    alert_rule_test:
      - {alertname: PodwireNodeRangeFilling, eval_time: 9m, exp_alerts: []}
      - alertname: PodwireNodeRangeFilling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The node has used over 90% of its pod addresses.
              runbook_url: docs/monitoring.md#podwirenoderangefilling
  - interval: 1m
    input_series:
      - {series: 'podwire_controller_pool_used_blocks{node="a"}', values: 220x9 240x30}
      - {series: 'podwire_controller_pool_blocks{node="a"}', values: 256x40}
    alert_rule_test:
      - {alertname: PodwireClusterRangeFilling, eval_time: 9m, exp_alerts: []}
      - alertname: PodwireClusterRangeFilling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: Over 90% of the node ranges of a pool are in use.
              runbook_url: docs/monitoring.md#podwireclusterrangefilling
  - interval: 1m
    input_series:
      - {series: 'podwire_agent_conntrack_entries{node="a"}', values: 700x9 900x30}
      - {series: 'podwire_agent_conntrack_limit{node="a"}', values: 1000x40}
    alert_rule_test:
      - {alertname: PodwireConntrackFilling, eval_time: 9m, exp_alerts: []}
      - alertname: PodwireConntrackFilling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The conntrack table is over 80% full.
              runbook_url: docs/monitoring.md#podwireconntrackfilling
  - interval: 1m
    input_series:
      - {series: 'podwire_agent_policy_audit{node="a"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: PodwirePolicyInAudit, eval_time: 9m, exp_alerts: []}
      - alertname: PodwirePolicyInAudit
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The node lets pass what policy denies.
              runbook_url: docs/monitoring.md#podwirepolicyinaudit
  - interval: 1m
    input_series:
      - {series: 'podwire_agent_problem{reason="PolicyLimitExceeded",node="a"}', values: _x10 1x30}
    alert_rule_test:
      - {alertname: PodwirePolicyRefused, eval_time: 9m, exp_alerts: []}
      - alertname: PodwirePolicyRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: warning, reason: PolicyLimitExceeded}
            exp_annotations:
              summary: Policies are not enforced as they are written.
              runbook_url: docs/monitoring.md#podwirepolicyrefused
  - interval: 1m
    input_series:
      - {series: 'podwire_agent_warnings_total{reason="InvalidPolicy",node="a"}', values: _x10 1x30}
    alert_rule_test:
      - {alertname: PodwirePolicyInvalid, eval_time: 9m, exp_alerts: []}
      - alertname: PodwirePolicyInvalid
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: warning, reason: InvalidPolicy}
            exp_annotations:
              summary: A policy cannot be compiled, and allows nothing.
              runbook_url: docs/monitoring.md#podwirepolicyinvalid
  - interval: 1m
    input_series:
      - {series: 'podwire_agent_repairs_total{kind="network",node="a"}', values: 3x9 3+5x30}
    alert_rule_test:
      - {alertname: PodwireRepairLoop, eval_time: 9m, exp_alerts: []}
      - alertname: PodwireRepairLoop
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: warning, kind: network}
            exp_annotations:
              summary: Another program keeps undoing what the agent makes.
              runbook_url: docs/monitoring.md#podwirerepairloop
  - interval: 1m
    input_series:
      - {series: 'podwire_agent_encryption_phase{phase="strict",node="a"}', values: 1x9 stale}
      - {series: 'podwire_agent_encryption_phase{phase="starting",node="a"}', values: _x10 1x30}
    alert_rule_test:
      - {alertname: PodwireClearText, eval_time: 9m, exp_alerts: []}
      - alertname: PodwireClearText
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: critical, phase: starting}
            exp_annotations:
              summary: Encryption is asked for, and this node still sends or accepts clear text.
              runbook_url: docs/monitoring.md#podwirecleartext
