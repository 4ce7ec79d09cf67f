apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podwire-controller-lease
  namespace: ${namespace}
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [${lease}]
    verbs: [get, patch]
  # RBAC cannot limit a creation to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podwire-controller-lease
  namespace: ${namespace}
  labels: {app.kubernetes.io/name: podwire, app.kubernetes.io/component: controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podwire-controller-lease}
subjects:
  - {kind: ServiceAccount, name: podwire-controller, namespace: kube-system}
