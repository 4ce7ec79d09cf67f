{{- if .Values.windows.enabled }}
{{- $status := include "podwire.agentStatus" . }}
{{- $_ := required "apiServer: a Windows node reaches no Service before its agent has run; give the URL" .Values.apiServer }}
{{- $named := dict "metrics-bind-address" $status }}
{{- $flags := list }}
{{- if not .Values.uninstall }}
  {{- $_ := set $named "cluster-cidr" (required "clusterCidr: Windows nodes need it" (include "podwire.clusterCidr" .)) }}
  {{- $services := required "serviceClusterIpRange: Windows nodes need it" .Values.serviceClusterIpRange }}
  {{- $_ := set $named "service-cluster-ip-range" $services }}
  {{- if regexMatch "--encryption[= ]wireguard" (join " " .Values.agent.flags) }}
    {{- fail "agent.flags: Windows nodes cannot encrypt; remove --encryption, or windows.enabled" }}
  {{- end }}
  {{- range .Values.agent.flags }}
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
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: podwire-windows
  namespace: kube-system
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
      labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: windows-agent}
    spec:
      serviceAccountName: podwire
      priorityClassName: system-node-critical
      hostNetwork: true
      enableServiceLinks: false
      os: {name: windows}
      nodeSelector: {kubernetes.io/os: windows}
      tolerations:
        - operator: Exists
      # A HostProcess container is a process of the host, so it needs no mounts. HNS takes orders from no lesser user.
      securityContext:
        windowsOptions: {hostProcess: true, runAsUserName: 'NT AUTHORITY\SYSTEM'}
      containers:
        - name: agent
          image: {{ .Values.windows.image | default (printf "localhost/podwire:%s-windows" .Chart.AppVersion) | quote }}
          imagePullPolicy: IfNotPresent
          command: ['%CONTAINER_SANDBOX_MOUNT_POINT%\podwire.exe']
          args: {{ include "podwire.args" $args }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          {{- if and $status (not .Values.uninstall) }}
          livenessProbe: {{ include "podwire.livenessProbe" $status }}
          {{- end }}
          {{- if $status }}
          readinessProbe: {{ include "podwire.readinessProbe" $status }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
