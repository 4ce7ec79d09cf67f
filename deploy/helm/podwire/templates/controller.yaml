{{- $controller := .Values.controller }}
{{- $lease := $controller.leaderElectResourceName }}
{{- $leaseNamespace := $controller.leaderElectResourceNamespace }}
{{- if .Values.allocateNodeCidrs }}
{{- $status := include "podwire.controllerStatus" . }}
{{- $named := dict "metrics-bind-address" $status "cluster-cidr" (include "podwire.clusterCidr" .) }}
{{- $_ := set $named "service-cluster-ip-range" .Values.serviceClusterIpRange }}
{{- $_ := set $named "leader-elect-resource-name" $lease }}
{{- $_ := set $named "leader-elect-resource-namespace" $leaseNamespace }}
{{- $args := dict "values" .Values "named" $named "command" (list "controller") "flags" $controller.flags }}
{{- $isAlone := regexMatch "(?i)--leader-elect=(f|n|off|0)" (join " " $controller.flags) }}
{{- $replicas := $controller.replicas | default (ternary 1 2 $isAlone) | int }}
{{- if and $isAlone (gt $replicas 1) }}
  {{- fail "controller.replicas: with --leader-elect=false, two would give one range twice; use 1" }}
{{- end }}
{{ include "podwire.objects" (dict "root" . "name" "controller-rights") }}
{{- if include "podwire.hasCloud" . }}
---
{{ include "podwire.objects" (dict "root" . "name" "controller-cloud-rights") }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podwire-controller-lease
  namespace: {{ $leaseNamespace | default "kube-system" | quote }}
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $lease | default "podwire-controller" | quote }}]
    verbs: [get, patch]
  # RBAC cannot limit a creation to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podwire-controller-lease
  namespace: {{ $leaseNamespace | default "kube-system" | quote }}
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podwire-controller-lease}
subjects:
  - {kind: ServiceAccount, name: podwire-controller, namespace: {{ include "podwire.namespace" . | quote }} }
---
{{- $usual := include "podwire.controllerPlacement" . | fromYaml }}
{{- $pod := dict "values" .Values "own" .Values.controller "usual" $usual "component" "controller" "os" "linux" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: podwire-controller
  namespace: {{ include "podwire.namespace" . | quote }}
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
spec:
  replicas: {{ $replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
  # Old pods go first, since on a single node a new one has no room until then. Recreate also waits for those on dead
  # nodes, so it is only for a controller with no election.
  {{- if $isAlone }}
  strategy: {type: Recreate}
  {{- else }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 100%}}
  {{- end }}
  template:
    metadata:
      {{- include "podwire.podMetadata" $pod | nindent 6 }}
    spec:
      serviceAccountName: podwire-controller
      # There is no pod network until the controller has run.
      hostNetwork: true
      enableServiceLinks: false
      {{- include "podwire.placement" $pod | nindent 6 }}
      containers:
        - name: controller
          image: {{ include "podwire.image" . }}
          imagePullPolicy: {{ .Values.imagePullPolicy | default "IfNotPresent" }}
          command: [podwire]
          args: {{ include "podwire.args" $args }}
          {{- with concat (.Values.extraEnv | default list) (.Values.controller.extraEnv | default list) }}
          env: {{ toJson . }}
          {{- end }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          resources: {{ include "podwire.resources" $pod }}
          {{- if $status }}
          livenessProbe: {{ include "podwire.livenessProbe" $status }}
          readinessProbe: {{ include "podwire.readinessProbe" $status }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- else if or $controller.flags $controller.replicas $lease $leaseNamespace }}
  {{- fail "controller: there is none to configure; set allocateNodeCidrs to true" }}
{{- end }}

{{- define "podwire.controllerPlacement" -}}
priorityClassName: system-cluster-critical
# The taints of a new cluster, and no others, so that a replica leaves a node that is drained or dead.
tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists}
  - {key: node.kubernetes.io/network-unavailable, operator: Exists}
  - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
affinity:
  # Its token can change every Node, so it is best kept away from workloads.
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
{{- end }}
