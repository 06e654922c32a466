# Whoever reaches a runtime's port can give it a function, so only the router may. Functions can
# still call out; add an egress rule to stop that.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-from-the-router
  namespace: poolmgr-functions
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: poolmgr-router
          podSelector:
            matchLabels:
              app.kubernetes.io/name: router
      ports:
        - port: 8888 # the runtime
        - port: 8889 # the loader
---
# Anyone may call a function. Functions may not read the router's stats and metrics, and only
# the router's own replicas reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: router
  namespace: poolmgr-router
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: router
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
    - from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: NotIn
                values: [poolmgr-functions]
      ports:
        - port: admin
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: router
      ports:
        - port: peers
