{{- if .Values.windows.enabled }}
{{- $status := include "podwire.agentStatus" . }}
{{- $_ := required "apiServer: a Windows node reaches no Service before its agent has run; give the URL" .Values.apiServer }}
{{- $named := dict "metrics-bind-address" $status }}
{{- $flags := list }}
{{- $shared := include "podwire.agentFlags" . | fromJsonArray }}
{{- if not .Values.uninstall }}
  {{- $_ := set $named "cluster-cidr" (required "clusterCidr: Windows nodes need it" (include "podwire.clusterCidr" .)) }}
  {{- $services := required "serviceClusterIpRange: Windows nodes need it" .Values.serviceClusterIpRange }}
  {{- $_ := set $named "service-cluster-ip-range" $services }}
  {{- if regexMatch "--encryption[= ]wireguard" (join " " $shared) }}
    {{- fail "agent.flags: Windows nodes cannot encrypt; remove --encryption, or windows.enabled" }}
  {{- end }}
  {{- range $shared }}
    {{- if not (regexMatch "^--(interface|services$|nodeport-addresses|fast-path)" .) }}{{ $flags = append $flags . }}{{ end }}
  {{- end }}
  {{- if and (include "podwire.hasCloud" .) (not (contains "--backend" (join " " $flags))) }}
    {{- $flags = append $flags "--backend=none" }}
  {{- end }}
{{- end }}
{{- range .Values.windows.flags }}
  {{- if not (and $.Values.uninstall (hasPrefix "--interface" .)) }}{{ $flags = append $flags . }}{{ end }}
{{- end }}
{{- $command := ternary (list "uninstall" "--linger") (list "agent") .Values.uninstall }}
{{- $args := dict "values" .Values "named" $named "command" $command "flags" $flags }}
{{- $usual := include "podwire.agentPlacement" . | fromYaml }}
{{- $pod := dict "values" .Values "own" .Values.windows "usual" $usual "component" "windows-agent" "os" "windows" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: podwire-windows
  namespace: {{ include "podwire.namespace" . | quote }}
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: windows-agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: windows-agent}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: {{ toJson .Values.agent.maxUnavailable }}
  template:
    metadata:
      {{- include "podwire.podMetadata" $pod | nindent 6 }}
    spec:
      serviceAccountName: podwire
      hostNetwork: true
      enableServiceLinks: false
      os: {name: windows}
      {{- include "podwire.placement" $pod | nindent 6 }}
      # A HostProcess container is a process of the host, so it needs no mounts. HNS takes orders from no lesser user.
      securityContext:
        windowsOptions: {hostProcess: true, runAsUserName: 'NT AUTHORITY\SYSTEM'}
      containers:
        - name: agent
          image: {{ .Values.windows.image | default (printf "localhost/podwire:%s-windows" .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy | default "IfNotPresent" }}
          command: ['%CONTAINER_SANDBOX_MOUNT_POINT%\podwire.exe']
          args: {{ include "podwire.args" $args }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- range concat (.Values.extraEnv | default list) (.Values.windows.extraEnv | default list) }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ include "podwire.resources" $pod }}
          {{- if and $status (not .Values.uninstall) }}
          livenessProbe: {{ include "podwire.livenessProbe" $status }}
          {{- end }}
          {{- if $status }}
          readinessProbe: {{ include "podwire.readinessProbe" $status }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
