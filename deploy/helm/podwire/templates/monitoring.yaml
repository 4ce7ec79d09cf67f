{{- /* With --reuse-values, an earlier release's values have none of these. */}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- $labels := merge (dict "app.kubernetes.io/name" "podwire") ($monitoring.labels | default dict) }}
{{- if $monitoring.podMonitor }}
{{- $host := regexReplaceAll ":[0-9]+$" (include "podwire.agentStatus" .) "" }}
{{- if or (not (include "podwire.agentStatus" .)) (regexMatch "^(localhost|127\\.|\\[::1\\])" $host) }}
  {{- fail "metricsBindAddress: Prometheus cannot reach the nodes' loopback; with monitoring.podMonitor, set it to :9620" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: podwire, namespace: {{ include "podwire.namespace" . | quote }}, labels: {{ toJson $labels }} }
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: podwire}
  # The pods declare no port, since on the host's network that would claim a host port.
  podMetricsEndpoints:
    {{- range $component, $status := dict ".*agent" "podwire.agentStatus" "controller" "podwire.controllerStatus" }}
    - relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], regex: {{ quote $component }} }
        {{- $port := regexFind "[0-9]+$" (include $status $) }}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "([0-9.]+)", targetLabel: __address__, replacement: "$1:{{ $port }}"}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:{{ $port }}"}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: podwire, namespace: {{ include "podwire.namespace" . | quote }}, labels: {{ toJson $labels }} }
spec:
  {{- $link := printf "runbook_url: %s/" ($monitoring.manualUrl | default "docs" | trimSuffix "/") }}
  {{- .Files.Get "monitoring/alerts.yaml" | replace "runbook_url: docs/" $link | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: podwire-dashboard, namespace: {{ include "podwire.namespace" . | quote }}, labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }} }
data:
  podwire.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
