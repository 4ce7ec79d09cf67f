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
{{ .Files.Get "objects/controller-rights.yaml" }}
{{- if include "podwire.hasCloud" . }}
---
{{ .Files.Get "objects/controller-cloud-rights.yaml" }}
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
  - {kind: ServiceAccount, name: podwire-controller, namespace: kube-system}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: podwire-controller
  namespace: kube-system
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
      labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
    spec:
      serviceAccountName: podwire-controller
      priorityClassName: system-cluster-critical
      # There is no pod network until the controller has run.
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux}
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
      containers:
        - name: controller
          image: {{ include "podwire.image" . }}
          imagePullPolicy: IfNotPresent
          command: [podwire]
          args: {{ include "podwire.args" $args }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          {{- if $status }}
          livenessProbe: {{ include "podwire.livenessProbe" $status }}
          readinessProbe: {{ include "podwire.readinessProbe" $status }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- else if or $controller.flags $controller.replicas $lease $leaseNamespace }}
  {{- fail "controller: there is none to configure; set allocateNodeCidrs to true" }}
{{- end }}
