# Optional, for Kubernetes 1.29 and later. It is not in the kustomization, since it is cluster-wide:
#   kubectl apply -f deploy/flowschema.yaml
#
# A busy API server queues all of a service account's requests together, so a heartbeat can wait
# behind a burst of creates until its replica is taken for dead. This gives Leases their own queue.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: poolmgr-heartbeats
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 5 # about 2% of a default API server's capacity
    lendablePercent: 0
    limitResponse:
      type: Queue
      queuing: {queues: 1, handSize: 1, queueLengthLimit: 200} # there is only one flow
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: poolmgr-heartbeats
spec:
  matchingPrecedence: 1000 # before the built-in service-accounts, at 9000
  priorityLevelConfiguration:
    name: poolmgr-heartbeats
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: router
            namespace: poolmgr-router
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: [poolmgr-functions]
          verbs: ["*"]
