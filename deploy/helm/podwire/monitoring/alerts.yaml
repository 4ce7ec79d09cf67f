# Alert rules for Prometheus. Each `runbook_url` is a place in podwire's manual.
groups:
  - name: podwire
    rules:
      - alert: PodwirePeerUnreachable
        expr: podwire_agent_broken_paths > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pods of this node do not reach those of another.
          runbook_url: docs/monitoring.md#podwirepeerunreachable
      - alert: PodwireAPIServerLost
        expr: podwire_agent_problem{reason="APIServerLost"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent has lost the API server.
          runbook_url: docs/monitoring.md#podwireapiserverlost
      - alert: PodwireNodeRangeFilling
        expr: podwire_agent_range_used_addresses / podwire_agent_range_addresses > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The node has used over 90% of its pod addresses.
          runbook_url: docs/monitoring.md#podwirenoderangefilling
      - alert: PodwireClusterRangeFilling
        expr: podwire_controller_pool_used_blocks / podwire_controller_pool_blocks > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 90% of the node ranges of a pool are in use.
          runbook_url: docs/monitoring.md#podwireclusterrangefilling
      - alert: PodwireConntrackFilling
        expr: podwire_agent_conntrack_entries / podwire_agent_conntrack_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The conntrack table is over 80% full.
          runbook_url: docs/monitoring.md#podwireconntrackfilling
      - alert: PodwirePolicyInAudit
        expr: podwire_agent_policy_audit > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The node lets pass what policy denies.
          runbook_url: docs/monitoring.md#podwirepolicyinaudit
      - alert: PodwirePolicyRefused
        expr: podwire_agent_problem{reason=~"PolicyLimitExceeded|PolicyNotEnforced"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Policies are not enforced as they are written.
          runbook_url: docs/monitoring.md#podwirepolicyrefused
      - alert: PodwirePolicyInvalid
        expr: >-
          increase(podwire_agent_warnings_total{reason="InvalidPolicy"}[1h]) > 0
          or (podwire_agent_warnings_total{reason="InvalidPolicy"} unless podwire_agent_warnings_total offset 1h)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A policy cannot be compiled, and allows nothing.
          runbook_url: docs/monitoring.md#podwirepolicyinvalid
      - alert: PodwireRepairLoop
        expr: increase(podwire_agent_repairs_total[10m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Another program keeps undoing what the agent makes.
          runbook_url: docs/monitoring.md#podwirerepairloop
      - alert: PodwireClearText
        expr: >-
          podwire_agent_encryption_phase{phase!~"off|strict"} > 0
          or (podwire_agent_encryption_phase{phase="off"} > 0 and on () podwire_agent_encryption_phase{phase!="off"} > 0)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Encryption is asked for, and this node still sends or accepts clear text.
          runbook_url: docs/monitoring.md#podwirecleartext
