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
  # For policy, and to see whether another network's daemon runs on the node.
  - {apiGroups: [""], resources: [namespaces, pods], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  # An Event about a policy goes in the policy's namespace.
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podwire
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podwire}
subjects:
  - {kind: ServiceAccount, name: podwire, namespace: kube-system}
