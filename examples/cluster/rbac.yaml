# All that the dispatcher needs in a cluster. Job pods go in the namespace `stoker`.
apiVersion: v1
kind: Namespace
metadata: {name: stoker}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: dispatcher, namespace: stoker}
---
# To see nodes, and what other pods already use of them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: stoker-watch}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  # To cordon a node before releasing it. Static pools can do without. With Karpenter, add `delete`.
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: stoker-watch}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stoker-watch}
subjects: [{kind: ServiceAccount, name: dispatcher, namespace: stoker}]
---
# To run attempts, pulls and checks. Each token's Secret is owned by its pod, and is removed with it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: run-jobs, namespace: stoker}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # Only with `kubernetes.network_policies`.
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: run-jobs, namespace: stoker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: run-jobs}
subjects: [{kind: ServiceAccount, name: dispatcher, namespace: stoker}]
