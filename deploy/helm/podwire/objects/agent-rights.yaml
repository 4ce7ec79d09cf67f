apiVersion: v1
kind: ServiceAccount
metadata:
  name: podwire
  namespace: kube-system
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: agent}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podwire
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: agent}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  # The admission policy narrows this to one annotation and one condition of the agent's own Node.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # To see whether another network's daemon runs on the node.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podwire
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podwire}
subjects:
  - {kind: ServiceAccount, name: podwire, namespace: kube-system}
---
# Events about objects that have no namespace go in this one.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podwire
  namespace: default
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: agent}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podwire
  namespace: default
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podwire}
subjects:
  - {kind: ServiceAccount, name: podwire, namespace: kube-system}
