{{- define "podwire.image" -}}
{{- $image := .Values.image | default dict }}
{{- if kindIs "map" $image }}
  {{- $name := printf "%s:%v" ($image.repository | default "localhost/podwire") ($image.tag | default .Chart.AppVersion) }}
  {{- $image = list $name $image.digest | compact | join "@" }}
{{- end }}
{{- quote $image }}
{{- end }}

{{- define "podwire.namespace" -}}
{{ .Values.namespace | default .Release.Namespace }}
{{- end }}

{{/* One of the files in objects/, with its service account in the pods' namespace. Leases stay where they are. */}}
{{- define "podwire.objects" -}}
{{- $namespace := include "podwire.namespace" .root }}
{{- $text := .root.Files.Get (printf "objects/%s.yaml" .name) }}
{{- $account := "(kind: ServiceAccount(, |\\s+metadata:\\s+)name: [a-z-]+,?\\s+namespace: )kube-system" }}
{{- $text = regexReplaceAll $account $text (printf "${1}%q" $namespace) }}
{{- replace "serviceaccount:kube-system:" (printf "serviceaccount:%s:" $namespace) $text }}
{{- end }}

{{/* The metadata of a workload's pods. `own` is that workload's values. */}}
{{- define "podwire.podMetadata" -}}
{{- $labels := dict "app.kubernetes.io/name" "podwire" "app.kubernetes.io/component" .component -}}
labels: {{ merge $labels (.own.podLabels | default dict) (.values.podLabels | default dict) | toJson }}
{{- with merge dict (.own.podAnnotations | default dict) (.values.podAnnotations | default dict) }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Where those pods run. What `own` leaves empty comes from the shared values, and then from `usual`. */}}
{{- define "podwire.placement" -}}
{{- $selector := merge (dict "kubernetes.io/os" .os) (.own.nodeSelector | default .values.nodeSelector | default dict) -}}
nodeSelector: {{ toJson $selector }}
{{- range $key := list "priorityClassName" "tolerations" "affinity" "imagePullSecrets" }}
{{- with get $.own $key | default (get $.values $key) | default (get $.usual $key) }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "podwire.resources" -}}
{{ .own.resources | default .values.resources | default (dict "requests" (dict "cpu" "10m" "memory" "32Mi")) | toJson }}
{{- end }}

{{/* The agents' flags that have values of their own, and then the others. */}}
{{- define "podwire.agentFlags" -}}
{{- $flags := list }}
{{- $names := dict "backend" "backend" "mtu" "mtu" "encryption" "encryption" "wireguardPort" "wireguard-port" }}
{{- $_ := merge $names (dict "isolation" "isolation" "fastPath" "fast-path" "nodeportAddresses" "nodeport-addresses") }}
{{- $_ := merge $names (dict "services" "services" "policyAudit" "policy-audit") }}
{{- range $key, $name := $names }}
  {{- with get $.Values.agent $key }}
    {{- if regexMatch (printf "(^| )--%s( |=|$)" $name) (join " " $.Values.agent.flags) }}
      {{- fail (printf "agent.flags: --%s is also set as agent.%s; remove one" $name $key) }}
    {{- end }}
    {{- $flags = append $flags (ternary (printf "--%s" $name) (printf "--%s=%v" $name .) (kindIs "bool" .)) }}
  {{- end }}
{{- end }}
{{- concat $flags .Values.agent.flags | toJson }}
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
