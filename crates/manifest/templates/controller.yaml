apiVersion: apps/v1
kind: Deployment
metadata:
  name: podwire-controller
  namespace: kube-system
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
spec:
  replicas: ${replicas}
  selector:
    matchLabels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
  # Old pods go first, since on a single node a new one has no room until then. Recreate also waits for those on dead
  # nodes, so it is only for a controller with no election.
  strategy: ${strategy}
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
          image: ${image}
          imagePullPolicy: IfNotPresent
          command: [podwire]
          args: ${args}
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
          livenessProbe: ${liveness}
          readinessProbe: ${readiness}
          terminationMessagePolicy: FallbackToLogsOnError
