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
      maxUnavailable: ${max_unavailable}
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
          image: ${image}
          imagePullPolicy: IfNotPresent
          command: ['%CONTAINER_SANDBOX_MOUNT_POINT%\podwire.exe']
          args: ${args}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          livenessProbe: ${liveness}
          readinessProbe: ${readiness}
          terminationMessagePolicy: FallbackToLogsOnError
