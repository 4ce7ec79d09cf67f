# The least that `podwire check`, `trace`, `flows`, `policy suggest` and `status NODE` need. Bind both roles.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podwire-inspector}
rules:
  # `check` needs only to list Nodes and Services.
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces, pods, services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  - {apiGroups: [policy.networking.k8s.io], resources: [clusternetworkpolicies], verbs: [list]}
  # This tells in which namespace the agents run.
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [podwire], verbs: [get]}
---
# RBAC cannot narrow this to the agents' pods, so whoever has it is in effect an administrator of the nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwire-inspector, namespace: kube-system}
rules:
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
