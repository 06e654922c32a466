apiVersion: v1
kind: ServiceAccount
metadata:
  name: router
  namespace: poolmgr-router
---
# With -services, also allow create and get on services.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: router
  namespace: poolmgr-functions
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, patch, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, get, list, watch, patch, delete]
  # Optional. It lets an error say why a pod cannot start, such as which Secret is missing.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Optional. It lets the host read what functions print, which may hold their secrets.
  # - apiGroups: [""]
  #   resources: [pods/log]
  #   verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: router
  namespace: poolmgr-functions
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: router
subjects:
  - kind: ServiceAccount
    name: router
    namespace: poolmgr-router
