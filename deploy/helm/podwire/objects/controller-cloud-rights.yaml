# With a cloud, the controller says when a node's range is reachable, in the condition NetworkUnavailable.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podwire-controller-cloud
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
rules:
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podwire-controller-cloud
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podwire-controller-cloud}
subjects:
  - {kind: ServiceAccount, name: podwire-controller, namespace: kube-system}
