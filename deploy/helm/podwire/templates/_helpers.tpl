{{- define "podwire.image" -}}
{{ .Values.image | default (printf "localhost/podwire:%s" .Chart.AppVersion) | quote }}
{{- end }}

{{/* Where the agent serves its probes, or nothing. */}}
{{- define "podwire.agentStatus" -}}
{{ if contains ":" (toString .Values.metricsBindAddress) }}{{ .Values.metricsBindAddress }}{{ end }}
{{- end }}

{{/* The controller may share the agent's node, and takes the next port. */}}
{{- define "podwire.controllerStatus" -}}
{{- with include "podwire.agentStatus" . -}}
{{ regexReplaceAll "[0-9]+$" . "" }}{{ regexFind "[0-9]+$" . | atoi | add1 }}
{{- end }}
{{- end }}

{{- define "podwire.clusterCidr" -}}
{{- $needsOne := and .Values.allocateNodeCidrs (not (has "--cidr-allocator-type=CloudAllocator" .Values.controller.flags)) -}}
{{ .Values.clusterCidr | default (ternary "10.244.0.0/16" "" $needsOne) }}
{{- end }}

{{/* Something if the controller keeps a cloud in step, and otherwise nothing. */}}
{{- define "podwire.hasCloud" -}}
{{ regexFind "--cidr-allocator-type=(IPAM|Cloud)|--configure-cloud-routes( |$|=(?i:t|y|on|1))" (join " " .Values.controller.flags) }}
{{- end }}

{{/* A container's arguments: `command`, the flags that `named` and the shared values set, and `flags`. */}}
{{- define "podwire.args" -}}
{{- $named := dict "api-server" .values.apiServer "log-format" .values.logFormat "log-level" .values.logLevel }}
{{- $named = merge $named .named }}
{{- $words := .command }}
{{- range $name, $value := $named }}
  {{- if $value }}{{ $words = append $words (printf "--%s=%s" $name $value) }}{{ end }}
{{- end }}
{{- range .flags }}
  {{- $name := regexFind "^[^=]*" . | trimPrefix "--" }}
  {{- if has $name (list "kubeconfig" "node-name") }}
    {{- fail (printf "flags: each pod finds its own --%s; remove it" $name) }}
  {{- else if hasKey $named $name }}
    {{- fail (printf "flags: --%s has a value of its own in values.yaml; set that instead" $name) }}
  {{- end }}
  {{- $words = append $words . }}
{{- end }}
{{- /* The kubelet expands `$(NAME)`, and turns `$$` into `$`. */ -}}
[{{ range $index, $word := $words }}{{ if $index }}, {{ end }}{{ replace "$" "$$" $word | quote }}{{ end }}]
{{- end }}

{{/* The host and port at which the kubelet finds a daemon that listens on this address. */}}
{{- define "podwire.probeTarget" -}}
{{- $host := regexReplaceAll ":[0-9]+$" . "" | trimAll "[]" }}
{{- $host = get (dict "" "127.0.0.1" "localhost" "127.0.0.1" "0.0.0.0" "127.0.0.1" "::" "::1") $host | default $host -}}
host: {{ quote $host }}, port: {{ regexFind "[0-9]+$" . }}
{{- end }}

{{- define "podwire.livenessProbe" -}}
{httpGet: { {{- include "podwire.probeTarget" . }}, path: /healthz}, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}

{{- define "podwire.readinessProbe" -}}
{httpGet: { {{- include "podwire.probeTarget" . }}, path: /readyz}, timeoutSeconds: 5, periodSeconds: 5}
{{- end }}
